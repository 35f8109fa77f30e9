// The second half of attention: softmax's weights times the values, a segment at a time.
#pragma once

#include "kernels/query_group.h"

namespace samebit::SAMEBIT_ISA {

// A query's sums are its channels, and then the logical lanes of softmax's denominator.
inline int sums_width(const KVLayout& cache) { return cache.value_width + kSumLanes; }

inline void write_attended(const QueryGroup& group, const float* peaks, float* sums) {
  const KVLayout& cache = group.args.cache;
  for (int q = 0; q < group.count; ++q, sums += sums_width(cache)) {
    Vec denominator = splat(fold_lanes(sums + cache.value_width));
    if (group.args.sinks) denominator = denominator + exp(splat(group.sink(q) - peaks[q]));
    float* out = group.args.out + group.offsets[q];
    for (int i = 0; i < cache.head_dim; i += kLanes)
      store_first(out + i, cache.head_dim - i, load(sums + i) / denominator);
  }
}

// Sums weighted values. It lives in a thread's scratch memory, and is never initialised.
template <class Format>
class ValueSummer {
 public:
  // Adds the segment that starts at `from` to each query's `sums`, and prefetches the next segment
  // if that starts before `limit`.
  void add(const QueryGroup& group, int from, int limit, Scores scores, const float* peaks,
           float* sums) {
    group_ = &group, from_ = from, sums_ = sums;
    find_values(limit);
    each_query_tile(group.count, [&]<int Queries>(int first) {
      for (int q = first; q < first + Queries; ++q) weigh(q, scores.at(q, from), peaks[q]);
      constexpr int kVectors = tile_vectors(Queries);
      int channel = 0;
      for (; channel + kVectors * kLanes <= width(); channel += kVectors * kLanes)
        sum_tile<Queries, kVectors>(first, channel);
      for (; channel < width(); channel += kLanes) sum_tile<Queries, 1>(first, channel);
    });
  }

  // Prefetches the first segment, at `from`, which no earlier call of `add` has prefetched.
  static void prefetch_first(const QueryGroup& group, int from) {
    const HeadCache<Element> cache(group.args.cache, group.head);
    each_piece(group, from, [&](int, int slot, int count) {
      prefetch(cache.value(slot), count * group.args.cache.value_width * sizeof(Element));
    });
  }

 private:
  using Element = typename Format::Element;

  int width() const { return group_->args.cache.value_width; }

  // Calls body(position in the segment, slot, count) for the runs of it that any query sees.
  template <class Body>
  SAMEBIT_INLINE static void each_piece(const QueryGroup& group, int from, const Body& body) {
    const int first = max(from, group.begins[0]), to = min(from + kSegment, group.end);
    for (auto [run, end] = group.runs(first, to); run < end; ++run) {
      const int at = run->position - group.base, skipped = max(0, first - at);
      body(at + skipped - from, run->slot + skipped, min(run->count, to - at) - skipped);
    }
  }

  void find_values(int limit) {
    const HeadCache<Element> cache(group_->args.cache, group_->head);
    const size_t stride = width();
    each_piece(*group_, from_, [&](int at, int slot, int count) {
      const Element* stored = cache.value(slot);
      const uint16_t* values = Format::as_f16(stored, count * width(), staged_ + at * stride);
      const float* scales = cache.value_scale(slot);
      for (int i = 0; i < count; ++i) {
        values_[at + i] = values + i * stride;
        next_[at + i] = stored;
        scales_[at + i] = scales[i];
      }
    });
    if (from_ + kSegment >= limit) return;
    each_piece(*group_, from_ + kSegment, [&](int at, int slot, int count) {
      __builtin_prefetch(cache.value_scale(slot));
      const Element* values = cache.value(slot);
      for (int i = 0; i < count; ++i) next_[at + i] = values + i * stride;
    });
  }

  // weights = exp(score - peak) * value scale. The exps join the denominator, as in lane_sum.
  void weigh(int q, const float* scores, float peak) {
    const int begin = round_down(max(0, group_->begins[q] - from_), kSumLanes);
    const int end = min(kSegment, group_->ends[q] - from_);
    add_to_lanes(sums_ + q * sums_width(group_->args.cache) + width(), begin, end,
                 [&](int i) SAMEBIT_INLINE {
                   const Vec weight = exp(load(scores + i) - splat(peak));
                   store(weights_[q % kTileQueries] + i, weight * load(scales_ + i));
                   return weight;
                 });
  }

  template <int Queries, int Vectors>
  [[gnu::noinline]] void sum_tile(int first, size_t channel) {
    const int *begins = group_->begins + first, *ends = group_->ends + first;
    const int begin = max(0, begins[0] - from_), end = min(kSegment, ends[Queries - 1] - from_);
    if (begin >= end) return;
    const int shared_begin = clamp(begins[Queries - 1] - from_, begin, end);
    const int shared_end = clamp(ends[0] - from_, shared_begin, end);

    const auto weight = [&](int q, size_t i) SAMEBIT_INLINE { return weights_[q][i]; };
    const auto value = [&](size_t i, int v) SAMEBIT_INLINE {
      if (v * kLanes * sizeof(Element) % kCacheLine == 0)
        __builtin_prefetch(next_[i] + channel + v * kLanes);
      return load_f16(values_[i] + channel + v * kLanes);
    };
    // A position that a query may not see is skipped, not weighted by zero: 0 * NaN is NaN.
    const auto visible = [&](int q, int i) SAMEBIT_INLINE {
      return begins[q] <= from_ + i && from_ + i < ends[q];
    };
    Chains<Queries, Vectors> chains;
    chains.extend(begin, shared_begin, weight, value, visible);
    chains.extend(shared_begin, shared_end, weight, value);
    chains.extend(shared_end, end, weight, value, visible);
    float* const sums = sums_ + channel;
    const size_t stride = sums_width(group_->args.cache);
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      float* total = sums + (first + q) * stride + v * kLanes;
      store(total, load(total) + chains.sums[q][v]);
    });
  }

  const QueryGroup* group_;
  int from_;
  float* sums_;
  const uint16_t* values_[kSegment];
  const Element* next_[kSegment];
  alignas(64) float scales_[kSegment];
  alignas(64) float weights_[kTileQueries][kSegment];
  alignas(64) uint16_t staged_[kSegment * kLargestHeadDim];
};

}  // namespace samebit::SAMEBIT_ISA
