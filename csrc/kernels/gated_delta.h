// The gated delta rule, with the causal convolution before it.
//
// Prefill and decode run the same recurrence, one position at a time. The usual chunked form would
// give other bits. A state is read from one slot and written to others, so a chunk can run again.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

// log(1 + e^x), with log(1 + y) = 2 * atanh(y / (2 + y)).
SAMEBIT_INLINE inline Vec softplus(Vec x) {
  const Vec zero = splat(0.0f), decay = exp(minus_magnitude(x));
  const Vec ratio = decay / (splat(2.0f) + decay), square = ratio * ratio;
  Vec series = splat(2.0f / 15);
  for (int odd = 13; odd > 0; odd -= 2)
    series = fma(series, square, splat(2.0f / static_cast<float>(odd)));
  return fma(series, ratio, if_less(x, zero, zero, x));
}

// Runs one value head over one chunk. It lives in a thread's scratch memory, and is never
// initialised.
class DeltaHead {
 public:
  void run(const DeltaArgs& args, const StateView& chunk, int head) {
    args_ = &args, chunk_ = &chunk, head_ = head;
    const StateLayout& state = args.state;
    const int value_head = args.first_head + head, all_keys = args.key_heads * state.key_dim;
    const int key = value_head / (args.steps.width / args.key_heads) * state.key_dim;
    parts_[0] = {key, 0, state.key_dim};
    parts_[1] = {all_keys + key, state.key_dim, state.key_dim};
    parts_[2] = {2 * all_keys + value_head * state.value_dim, 2 * state.key_dim, state.value_dim};

    const float* from = chunk.read < 0 ? nullptr : at(chunk.read) + state.history_floats;
    for (int w = 0, row = 0; w < chunk.write_count; ++w) {
      const auto [end, slot] = chunk.writes[w];
      float* to = at(slot) + state.history_floats;
      if (!from) {
        std::memset(to, 0, (state.head_floats - state.history_floats) * sizeof(float));
        from = to;
      }
      for (; row < end; row = min(end, row + kRows), from = to)
        advance(row, min(kRows, end - row), from, to);
      save_history(end, at(slot));
    }
  }

 private:
  static constexpr int kRows = 16;
  static constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;
  static_assert(kWidestStrip % kStrip == 0 && kStrip == kStripPanels * 2 * kLanes);

  // The query, the key or the value.
  struct Part {
    int column;  // in the input
    int offset;  // in a row of the history
    int width;
  };

  float* at(size_t slot) const {
    const StateLayout& state = args_->state;
    return state.data + (slot * state.heads + head_) * state.head_floats;
  }

  int history_width() const { return parts_[2].offset + parts_[2].width; }

  // A negative row lies before the chunk.
  const float* input(const Part& part, int row) const {
    static constexpr float kZeros[kLargestStateDim] = {};
    if (row >= 0) return row_at(args_->mixed, chunk_->first_row + row) + part.column;
    if (chunk_->read < 0) return kZeros;
    return at(chunk_->read) + (args_->state.taps - 1 + row) * history_width() + part.offset;
  }

  void save_history(int end, float* history) const {
    for (int row = end + 1 - args_->state.taps; row < end; ++row, history += history_width()) {
      for (const Part& part : parts_)
        std::memcpy(history + part.offset, input(part, row), part.width * sizeof(float));
    }
  }

  // Lanes past the part's width get zeros.
  void convolve(const Part& part, int row, float* out) const {
    const int taps = args_->state.taps;
    const float* inputs[kMostTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(part, row + 1 - taps + tap);
    for (int i = 0; i < part.width; i += kLanes) {
      const float* filter = args_->filters + part.column + i;
      Vec sum = splat(0.0f);
      for (int tap = 0, left = part.width - i; tap < taps; ++tap, filter += args_->mixed.width)
        sum = fma(load_first(filter, left), load_first(inputs[tap] + i, left), sum);
      store(out + i, sum * sigmoid(sum));
    }
  }

  // Scales x to the Euclidean norm `length`.
  static void normalize(float* x, int width, float length) {
    const float squares = lane_sum(width, [&](int i) {
      const Vec v = load_first(x + i, width - i);
      return v * v;
    });
    const Vec factor = splat(length / __builtin_sqrtf(squares + 1e-6f));
    for (int i = 0; i < width; i += kLanes) store(x + i, load(x + i) * factor);
  }

  void find_gates(int first, int count) {
    const int head = args_->first_head + head_;
    for (int r = 0; r < kRows; ++r) {
      const int row = chunk_->first_row + first + min(r, count - 1);
      decays_[r] = row_at(args_->steps, row)[head] + args_->step_biases[head];
      strengths_[r] = row_at(args_->strengths, row)[head];
    }
    for (int r = 0; r < count; r += kLanes) {
      store(decays_ + r, exp(softplus(load(decays_ + r)) * splat(-args_->rates[head])));
      store(strengths_ + r, sigmoid(load(strengths_ + r)));
    }
  }

  void advance(int first, int count, const float* from, float* to) {
    const int key_dim = args_->state.key_dim, value_dim = args_->state.value_dim;
    find_gates(first, count);
    for (int r = 0; r < count; ++r) {
      convolve(parts_[0], first + r, queries_[r]);
      convolve(parts_[1], first + r, keys_[r]);
      convolve(parts_[2], first + r, values_[r]);
      for (int i = value_dim; i % kStrip; ++i) values_[r][i] = 0.0f;
    }
    for (int r = 0; r < count; ++r) {
      normalize(queries_[r], key_dim, 1.0f / __builtin_sqrtf(static_cast<float>(key_dim)));
      normalize(keys_[r], key_dim, 1.0f);
    }
    for (int channel = 0; channel < value_dim; channel += kStrip)
      advance_strip(count, channel, from + channel * key_dim, to + channel * key_dim);
    for (int r = 0; r < count; ++r) {
      const size_t row = chunk_->first_row + first + r;
      std::memcpy(args_->out + (row * args_->state.heads + head_) * value_dim, values_[r],
                  value_dim * sizeof(float));
      if (!all_finite(values_[r], value_dim))
        __atomic_store_n(args_->row_finite + row, false, __ATOMIC_RELAXED);
    }
  }

  // Replaces each row's value by its output. The pass that updates the memory for one row also
  // recalls the next row's key from it.
  void advance_strip(int count, int channel, const float* from, float* to) {
    using Strip = Chains<1, kStripVectors>;
    const size_t key_dim = args_->state.key_dim;
    Strip recalled;
    recalled.extend(
        0, key_dim, [&](int, size_t i) SAMEBIT_INLINE { return keys_[0][i]; },
        [&](size_t i, int v) SAMEBIT_INLINE {
          if (v * kVectorBytes % kCacheLine == 0) __builtin_prefetch(to + i * kStrip + v * kLanes);
          return load(from + i * kStrip + v * kLanes);
        });
    for (int r = 0; r < count; ++r, from = to) {
      const Vec decay = splat(decays_[r]);
      const float* next_key = keys_[min(r + 1, count - 1)];
      float* value = values_[r] + channel;
      Strip change, out;
      Strip::each([&](int, int v) SAMEBIT_INLINE {
        change.sums[0][v] =
            (load(value + v * kLanes) - decay * recalled.sums[0][v]) * splat(strengths_[r]);
      });
      recalled = {};
      for (size_t i = 0; i < key_dim; ++i) {
        const Vec key = splat(keys_[r][i]), query = splat(queries_[r][i]);
        const Vec next = splat(next_key[i]);
        Strip::each([&](int, int v) SAMEBIT_INLINE {
          const size_t place = i * kStrip + v * kLanes;
          if (v * kVectorBytes % kCacheLine == 0)
            __builtin_prefetch(from + place + key_dim * kStrip, 0, 2);
          const Vec memory = fma(key, change.sums[0][v], load(from + place) * decay);
          store(to + place, memory);
          out.sums[0][v] = fma(query, memory, out.sums[0][v]);
          recalled.sums[0][v] = fma(next, memory, recalled.sums[0][v]);
        });
      }
      Strip::each([&](int, int v) SAMEBIT_INLINE { store(value + v * kLanes, out.sums[0][v]); });
    }
  }

  const DeltaArgs* args_;
  const StateView* chunk_;
  int head_;
  Part parts_[3];
  alignas(64) float decays_[kRows], strengths_[kRows];
  alignas(64) float queries_[kRows][kLargestStateDim], keys_[kRows][kLargestStateDim];
  alignas(64) float values_[kRows][kLargestStateDim];
};

inline void gated_delta(ThreadPool& pool, const DeltaArgs& args) {
  const int heads = args.state.heads;
  pool.run(args.chunk_count * heads, sizeof(DeltaHead), [&](int index, std::byte* scratch) {
    reinterpret_cast<DeltaHead*>(scratch)->run(args, args.chunks[index / heads], index % heads);
  });
}

}  // namespace samebit::SAMEBIT_ISA
