#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <numeric>
#include <span>
#include <utility>

#include "require.h"
#include "scalar_math.h"

namespace samebit {
namespace {

// Logits are computed for this many rows at a time, so that scoring a long prompt takes little
// memory.
constexpr int kRowsAtOnce = 96;
constexpr int kLargestVocabulary = 1 << 22;  // the total mass must fit in 63 bits
// A search skips this many tokens at once if none of them can qualify.
constexpr int kBlock = 128;
constexpr float kMasked = -INFINITY;
constexpr float kProcessedFloor = -9999.0f;

// A token's place in the ranking as one integer: higher logits first, then lower ids.
using Place = uint64_t;

Place place_of(float logit, uint32_t id) {
  const uint32_t bits = std::bit_cast<uint32_t>(logit + 0.0f);
  return Place{bits >> 31 ? bits : ~bits & 0x7FFFFFFF} << 32 | id;
}

uint32_t id_at(Place place) { return static_cast<uint32_t>(place); }

// Works on one row of logits at a time, in one thread's scratch memory.
class RowSampler {
 public:
  static size_t scratch_bytes(int vocabulary) {
    return size_t(vocabulary) * (sizeof(Place) + 4 * sizeof(float));
  }

  RowSampler(const KernelSet& kernels, int vocabulary, std::byte* scratch)
      : kernels_(kernels),
        size_(vocabulary),
        places_(reinterpret_cast<Place*>(scratch)),
        adjusted_(reinterpret_cast<float*>(places_ + size_)),
        scores_(adjusted_ + size_),
        weights_(scores_ + size_),
        ids_(reinterpret_cast<uint32_t*>(weights_ + size_)) {}

  // Fills `sample`, whose top list already has its size. Returns false if there is no result.
  bool answer(const float* logits, const LogitsRequest& request, SamplerOutput& sample) {
    if (!kernels_.all_finite(logits, size_)) return false;
    const SamplerInput* draw = std::get_if<SamplerInput>(&request.token);
    if (!draw) {
      sample.token_id = std::get<int>(request.token);
    } else if (!draw_token(adjust(logits, *draw), *draw, sample.token_id)) {
      return false;
    }
    if (draw && draw->forced_id) sample.token_id = *draw->forced_id;
    if (!request.num_logprobs) return true;
    if (draw && draw->processed_logprobs) {
      score(processed(), kProcessedFloor, sample);
    } else {
      score(logits, -FLT_MAX, sample);
    }
    return true;
  }

 private:
  float peak_of_block(const float* x, int first) const {
    return kernels_.maximum(x + first, std::min(kBlock, size_ - first));
  }

  void score(const float* logits, float floor, SamplerOutput& sample) {
    const float peak = kernels_.maximum(logits, size_);
    const auto log_total = static_cast<float>(fixed_log(kernels_.sum_exp(logits, size_, peak)));
    const auto logprob = [&](uint32_t id) {
      return std::max(logits[id] - peak - log_total, floor);
    };
    const float own = logits[sample.token_id];
    sample.logprob = logprob(sample.token_id);
    const int id = sample.token_id;  // ties rank above it only if their ids are lower
    sample.rank = 1 + kernels_.count_above(logits, id, std::nextafter(own, kMasked)) +
                  kernels_.count_above(logits + id, size_ - id, own);
    if (sample.top.empty()) return;
    const std::span<Place> top =
        best(logits, static_cast<int>(sample.top.size()), [](int) { return true; });
    std::sort(top.begin(), top.end());
    for (size_t i = 0; i < top.size(); ++i) sample.top[i] = {id_at(top[i]), logprob(id_at(top[i]))};
  }

  // Returns the scores of the last draw's candidate tokens, and the floor for all others.
  const float* processed() {
    std::fill_n(weights_, size_, kProcessedFloor);
    for (const uint32_t id : candidates_) weights_[id] = std::max(scores_[id], kProcessedFloor);
    return weights_;
  }

  // The logits after biases, penalties and masks.
  const float* adjust(const float* logits, const SamplerInput& draw) {
    if (draw.biases.empty() && draw.prompt_ids.empty() && draw.output_ids.empty() &&
        draw.banned_ids.empty() && !draw.allowed_ids && !draw.allowed_bits) {
      return logits;
    }
    if (draw.allowed_ids) {
      std::fill_n(adjusted_, size_, kMasked);
      for (const int id : *draw.allowed_ids) adjusted_[id] = logits[id];
    } else {
      std::copy_n(logits, size_, adjusted_);
    }
    if (draw.allowed_bits) mask(*draw.allowed_bits);
    for (const int id : draw.banned_ids) adjusted_[id] = kMasked;
    for (const auto& [id, bias] : draw.biases) adjusted_[id] += static_cast<float>(bias);
    penalise(draw);
    return adjusted_;
  }

  void mask(std::span<const uint8_t> allowed) {
    for (int first = 0; first < size_; first += 8) {
      const uint8_t bits = size_t(first / 8) < allowed.size() ? allowed[first / 8] : 0;
      if (bits == 0xFF) continue;
      for (int id = first; id < std::min(size_, first + 8); ++id) {
        if (!(bits >> (id - first) & 1)) adjusted_[id] = kMasked;
      }
    }
  }

  void penalise(const SamplerInput& draw) {
    const auto repetition = static_cast<float>(draw.repetition_penalty);
    const auto frequency = static_cast<float>(draw.frequency_penalty);
    const auto presence = static_cast<float>(draw.presence_penalty);
    uint32_t* tally = ids_;  // one more than a token's count in the output, until it is penalised
    for (const auto* ids : {&draw.prompt_ids, &draw.output_ids}) {
      for (const int id : *ids) tally[id] = 1;
    }
    for (const int id : draw.output_ids) ++tally[id];
    for (const auto* ids : {&draw.prompt_ids, &draw.output_ids}) {
      for (const int id : *ids) {
        float& logit = adjusted_[id];
        if (tally[id] == 0 || logit == kMasked) continue;
        logit =
            std::clamp(logit > 0.0f ? logit / repetition : logit * repetition, -FLT_MAX, FLT_MAX);
        if (tally[id] > 1) logit = logit - frequency * static_cast<float>(tally[id] - 1) - presence;
        tally[id] = 0;
      }
    }
  }

  // False if every token is masked.
  bool draw_token(const float* logits, const SamplerInput& draw, int& token_id) {
    const float peak = kernels_.maximum(logits, size_);
    if (peak == kMasked) return false;
    if (const auto temperature = static_cast<float>(draw.temperature); temperature != 0.0f) {
      kernels_.temper(logits, size_, peak, temperature, scores_, weights_);
      candidates_ = filter(logits, draw);
      token_id = gumbel_arg_max(candidates_, draw.noise);
      return true;
    }
    int first = 0;
    while (peak_of_block(logits, first) < peak) first += kBlock;
    token_id = static_cast<int>(std::find(logits + first, logits + size_, peak) - logits);
    if (draw.processed_logprobs) {
      kernels_.temper(logits, size_, peak, 1.0f, scores_, weights_);
      std::iota(ids_, ids_ + size_, 0);
      candidates_ = {ids_, size_t(size_)};
    }
    return true;
  }

  // The ids that pass min_p, then top_k, then top_p, in no particular order.
  std::span<const uint32_t> filter(const float* logits, const SamplerInput& draw) {
    const auto min_p = static_cast<float>(draw.min_p);
    const auto passes = [&](int id) { return logits[id] != kMasked && weights_[id] >= min_p; };
    const bool has_top_k = draw.top_k && *draw.top_k < size_;
    if (!has_top_k && min_p == 0.0f && draw.top_p < 1.0) return nucleus_of_all(logits, draw.top_p);
    size_t count = 0;
    if (has_top_k) {
      for (const Place place : best(logits, *draw.top_k, passes)) ids_[count++] = id_at(place);
    } else {
      for (int id = 0; id < size_; ++id) {
        ids_[count] = id;
        count += passes(id);
      }
    }
    if (draw.top_p >= 1.0) return {ids_, count};
    return nucleus(logits, count, mass_needed(mass_of(count), draw.top_p));
  }

  // Returns the top `count` tokens among those that pass, unsorted, in one pass.
  template <class Passes>
  std::span<Place> best(const float* logits, int count, const Passes& passes) {
    const int capacity = static_cast<int>(std::min<int64_t>(size_, 2 * int64_t{count} + 64));
    int held = 0;
    float threshold = kMasked;  // a later token that only equals it ranks below those held
    const auto trim = [&] {
      std::nth_element(places_, places_ + count - 1, places_ + held);
      held = count;
      threshold = logits[id_at(places_[count - 1])];
    };
    for (int first = 0; first < size_; first += kBlock) {
      if (peak_of_block(logits, first) <= threshold) continue;
      for (int id = first; id < std::min(size_, first + kBlock); ++id) {
        if (logits[id] <= threshold || !passes(id)) [[likely]]
          continue;
        if (held == capacity) trim();
        places_[held++] = place_of(logits[id], id);
      }
    }
    if (held > count) trim();
    return {places_, size_t(held)};
  }

  int64_t mass(uint32_t id) const { return static_cast<int64_t>(weights_[id] * kMassUnit); }

  int64_t mass_of(size_t count) const {
    return std::accumulate(ids_, ids_ + count, int64_t{0},
                           [&](int64_t sum, uint32_t id) { return sum + mass(id); });
  }

  static int64_t mass_needed(int64_t total, double top_p) {
    const double target = std::ceil(top_p * static_cast<double>(total));
    return std::clamp<int64_t>(static_cast<int64_t>(target), 1, total);
  }

  // Returns a score below which no token is in the nucleus, because `count` such tokens together
  // have less than the `spare` mass. The margin is far larger than the rounding of exp and log.
  static float nucleus_threshold(int64_t spare, size_t count) {
    const double each = static_cast<double>(spare) / static_cast<double>(count) / kMassUnit;
    return each > 0.0 ? static_cast<float>(fixed_log(each) - 0.01) : kMasked;
  }

  // Masked tokens have no mass, so they can neither change the nucleus nor join it.
  std::span<const uint32_t> nucleus_of_all(const float* logits, double top_p) {
    const int64_t total = kernels_.total_mass(weights_, size_), needed = mass_needed(total, top_p);
    const float threshold = nucleus_threshold(total - needed, size_);
    size_t count = 0;
    for (int id = 0; id < size_; ++id) {
      ids_[count] = id;
      count += scores_[id] >= threshold;
    }
    return nucleus(logits, count, needed);
  }

  // Returns the shortest prefix of the ranking of ids_[0, count) that holds the `needed` mass.
  std::span<const uint32_t> nucleus(const float* logits, size_t count, int64_t needed) {
    // Each round drops tokens of low mass, which raises the threshold for the next round. That is
    // far cheaper than selection, as long as it drops many.
    for (size_t before = SIZE_MAX; count + before / 8 < before;) {
      const float threshold = nucleus_threshold(mass_of(count) - needed, count);
      before = std::exchange(count, 0);
      for (size_t i = 0; i < before; ++i) {
        const uint32_t id = ids_[count] = ids_[i];
        count += scores_[id] >= threshold;
      }
    }
    Place* end = std::transform(ids_, ids_ + count, places_,
                                [&](uint32_t id) { return place_of(logits[id], id); });
    // Bisect by selection. All before `begin` are in, and the last one in lies in [begin, end).
    for (Place* begin = places_; end - begin > 1;) {
      Place* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end);
      const int64_t first_half =
          std::accumulate(begin, middle, int64_t{0},
                          [&](int64_t sum, Place place) { return sum + mass(id_at(place)); });
      if (first_half >= needed) {
        end = middle;
      } else {
        needed -= first_half;
        begin = middle;
      }
    }
    return {ids_, std::transform(places_, end, ids_, id_at)};
  }

  int gumbel_arg_max(std::span<const uint32_t> ids, NoiseKey noise) {
    uint64_t* bits = places_;
    kernels_.random_bits(noise, ids.data(), static_cast<int>(ids.size()), bits);
    double highest = kMasked;
    uint32_t winner = ids[0];
    for (size_t i = 0; i < ids.size(); ++i) {
      // The noise is at most -log(u), which the leading zeros bound. That avoids nearly every log.
      const double score = scores_[ids[i]];
      if (score + (std::countl_zero(bits[i]) + 1.01) * kLn2 < highest) [[likely]]
        continue;
      const double noisy = score + gumbel(bits[i]);
      if (noisy > highest || (noisy == highest && ids[i] < winner)) {
        highest = noisy;
        winner = ids[i];
      }
    }
    return static_cast<int>(winner);
  }

  const KernelSet& kernels_;
  const int size_;
  Place* const places_;  // this and the arrays below: [size_]
  float* const adjusted_;
  float* const scores_;
  float* const weights_;
  uint32_t* const ids_;
  std::span<const uint32_t> candidates_;
};

void check(const LogitsRequest& request, int rows, int vocabulary) {
  const auto check_id = [=](int id) {
    require(id >= 0 && id < vocabulary, "a token id is outside the vocabulary");
  };
  require(request.row >= 0 && request.row < rows, "a request's row is outside the batch");
  require(request.num_logprobs.value_or(0) >= 0, "num_logprobs must not be negative");
  const SamplerInput* draw = std::get_if<SamplerInput>(&request.token);
  if (!draw) return check_id(std::get<int>(request.token));
  for (const auto* ids : {&draw->prompt_ids, &draw->output_ids, &draw->banned_ids})
    std::for_each(ids->begin(), ids->end(), check_id);
  if (draw->forced_id) check_id(*draw->forced_id);
  if (draw->allowed_ids)
    std::for_each(draw->allowed_ids->begin(), draw->allowed_ids->end(), check_id);
  const auto modest = [](double value) { return std::abs(value) <= 1e6; };
  for (const auto& [id, bias] : draw->biases) {
    check_id(id);
    require(modest(bias), "a bias is out of range");
  }
  require(draw->temperature >= 0.0 && draw->temperature <= FLT_MAX && draw->top_k.value_or(1) > 0 &&
              draw->top_p > 0.0 && draw->min_p <= 1.0 && draw->repetition_penalty >= FLT_MIN &&
              modest(draw->repetition_penalty) && modest(draw->frequency_penalty) &&
              modest(draw->presence_penalty),
          "a sampling setting is out of range");
}

}  // namespace

std::vector<std::optional<SamplerOutput>> sample_tokens(Device& device, const Matrix& head,
                                                        const Buffer& hidden,
                                                        const std::vector<LogitsRequest>& requests,
                                                        const std::optional<Join>& join,
                                                        std::optional<float> cap) {
  const PackedMatrix& weight = head.packed_for(device.kernels);
  const int vocabulary = join ? join->vocabulary : weight.outputs, width = weight.inputs;
  require(hidden.width == width, "the hidden states do not fit the head");
  require(vocabulary <= kLargestVocabulary, "the vocabulary is too large");
  require(vocabulary >= weight.outputs, "the head has more outputs than the vocabulary");
  std::vector<std::optional<SamplerOutput>> samples(requests.size(), SamplerOutput{});
  for (size_t i = 0; i < requests.size(); ++i) {
    check(requests[i], hidden.capacity, vocabulary);
    samples[i]->top.resize(std::min(requests[i].num_logprobs.value_or(0), vocabulary));
  }

  const Device::DeviceLock lock(device);
  const size_t floats = size_t(width) + vocabulary + (join ? weight.outputs : 0);
  auto* inputs =
      reinterpret_cast<float*>(lock.workspace.reserve(floats * kRowsAtOnce * sizeof(float)));
  float* logits = inputs + size_t(width) * kRowsAtOnce;
  float* part = join ? logits + size_t(vocabulary) * kRowsAtOnce : logits;
  for (size_t first = 0; first < requests.size(); first += kRowsAtOnce) {
    const int rows = static_cast<int>(std::min<size_t>(kRowsAtOnce, requests.size() - first));
    for (int i = 0; i < rows; ++i) {
      std::copy_n(hidden.data() + size_t(requests[first + i].row) * width, width,
                  inputs + size_t(i) * width);
    }
    const Projection projection{&weight, nullptr, part};
    lock.linear({inputs, rows, width}, &projection, 1);
    if (join) join->function({part, rows, weight.outputs}, {logits, rows, vocabulary});
    lock.pool.run(rows, RowSampler::scratch_bytes(vocabulary), [&](int i, std::byte* scratch) {
      RowSampler sampler(lock.kernels, vocabulary, scratch);
      std::optional<SamplerOutput>& sample = samples[first + i];
      float* own = logits + size_t(i) * vocabulary;
      if (cap) lock.kernels.soft_cap(own, vocabulary, *cap, own);
      if (!sampler.answer(own, requests[first + i], *sample)) sample.reset();
    });
  }
  return samples;
}

}  // namespace samebit
