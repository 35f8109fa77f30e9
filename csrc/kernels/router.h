// Chooses a row's experts and their weights.
#pragma once

#include "kernels/vocabulary.h"

namespace samebit::SAMEBIT_ISA {

// Experts are listed from the largest logit down, and a tie goes to the lower number. If a logit is
// not finite, the first experts get weights of NaN.
inline void route(const float* logits, int experts, int chosen, bool renormalizes, float* out) {
  float *numbers = out, *weights = out + chosen;
  if (!all_finite(logits, experts)) {
    for (int i = 0; i < chosen; ++i)
      numbers[i] = static_cast<float>(i), weights[i] = __builtin_nanf("");
    return;
  }
  for (int i = 0; i < chosen; ++i) weights[i] = -kInfinity;
  for (int expert = 0; expert < experts; ++expert) {
    const float logit = logits[expert];
    int place = chosen - 1;
    if (logit <= weights[place]) continue;
    for (; place > 0 && logit > weights[place - 1]; --place)
      numbers[place] = numbers[place - 1], weights[place] = weights[place - 1];
    numbers[place] = static_cast<float>(expert), weights[place] = logit;
  }
  const float peak = weights[0];
  const float total =
      renormalizes ? sum_exp(weights, chosen, peak) : sum_exp(logits, experts, peak);
  for (int i = 0; i < chosen; i += kLanes) {
    const Vec logit = load_first(weights + i, chosen - i, peak);
    store_first(weights + i, chosen - i, exp(logit - splat(peak)) / splat(total));
  }
}

}  // namespace samebit::SAMEBIT_ISA
