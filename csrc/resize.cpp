#include "resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "float_mode.h"
#include "require.h"
#include "scalar_math.h"

namespace samebit {
namespace {

constexpr int kFractionBits = 22, kChannels = 3;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

double sinc(double x) { return x == 0 ? 1 : cos_sin(x / 2).sin / (x * std::numbers::pi); }

int reach_of(Filter filter) {
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic ? 2 : 1;
}

double weight_at(Filter filter, double x) {
  if (x >= reach_of(filter)) return 0;
  if (filter == Filter::kLanczos) return sinc(x) * sinc(x / 3);
  if (filter == Filter::kBilinear) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

// The inputs that make one output, from `first` on.
struct Taps {
  int first;
  std::vector<int32_t> weights;
};

std::vector<Taps> taps_for(int inputs, int outputs, Filter filter) {
  const double step = double(inputs) / outputs, width = std::max(step, 1.0);
  const double reach = reach_of(filter) * width;
  std::vector<Taps> all;
  for (int output = 0; output < outputs; ++output) {
    const double center = (output + 0.5) * step;
    const int first = std::max(0, int(center - reach + 0.5));
    std::vector<double> weights;
    double total = 0;
    for (int i = first; i < std::min(inputs, int(center + reach + 0.5)); ++i)
      total += weights.emplace_back(weight_at(filter, std::abs((i - center + 0.5) * (1 / width))));
    Taps& taps = all.emplace_back(Taps{first, {}});
    for (const double weight : weights)
      taps.weights.push_back(int32_t(weight / total * (2 * kHalf) + (weight < 0 ? -0.5 : 0.5)));
  }
  return all;
}

uint8_t to_byte(int32_t sum) { return uint8_t(std::clamp(sum >> kFractionBits, 0, 255)); }

void resize_rows(Pixels<const uint8_t> from, Pixels<uint8_t> to, Filter filter) {
  const std::vector<Taps> all = taps_for(from.width, to.width, filter);
  uint8_t* out = to.data;
  for (size_t y = 0; y < size_t(from.height); ++y) {
    for (const auto& [first, weights] : all) {
      const uint8_t* in = from.data + (y * from.width + first) * kChannels;
      int32_t red = kHalf, green = kHalf, blue = kHalf;
      for (const int32_t weight : weights) {
        red += in[0] * weight, green += in[1] * weight, blue += in[2] * weight;
        in += kChannels;
      }
      for (const int32_t sum : {red, green, blue}) *out++ = to_byte(sum);
    }
  }
}

void resize_columns(Pixels<const uint8_t> from, Pixels<uint8_t> to, Filter filter) {
  const size_t bytes = size_t(to.width) * kChannels;
  std::vector<int32_t> sums(bytes);
  uint8_t* out = to.data;
  for (const auto& [first, weights] : taps_for(from.height, to.height, filter)) {
    std::ranges::fill(sums, kHalf);
    for (const uint8_t* in = from.data + first * bytes; const int32_t weight : weights) {
      for (size_t i = 0; i < bytes; ++i) sums[i] += in[i] * weight;
      in += bytes;
    }
    out = std::ranges::transform(sums, out, to_byte).out;
  }
}

}  // namespace

void resize(Pixels<const uint8_t> from, Pixels<uint8_t> to, Filter filter) {
  require(std::min({from.height, from.width, to.height, to.width}) > 0, "a picture is empty");
  const StrictFloatMode mode;
  std::vector<uint8_t> between;
  if (from.width != to.width) {
    between.resize(size_t(from.height) * to.width * kChannels);
    resize_rows(from, {between.data(), from.height, to.width}, filter);
    from = {between.data(), from.height, to.width};
  }
  if (from.height != to.height) return resize_columns(from, to, filter);
  std::copy_n(from.data, size_t(to.height) * to.width * kChannels, to.data);
}

}  // namespace samebit
