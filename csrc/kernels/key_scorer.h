// The first half of attention: the product of each query with each key that it attends to.
#pragma once

#include "kernels/query_group.h"

namespace samebit::SAMEBIT_ISA {

// Computes attention scores. It lives in a thread's scratch memory, and is never initialised.
template <class Format>
class KeyScorer {
 public:
  // Fills the scores of the positions from `from`, a segment's start, to `to`, and each query's
  // largest score, its sink included. Masked positions get -infinity, up to a multiple of 16.
  void score(const QueryGroup& group, int from, int to, Scores scores, float* peaks) {
    group_ = &group, scores_ = scores, from_ = from, to_ = round_up(to, kTileSlots);
    const auto [begin, end] = group.runs(max(from, group.begins[0]), to);
    const HeadCache<Element> cache(group.args.cache, group.head);
    for (const SlotRun* run = begin; run < end && run < begin + kRunsAtOnce; ++run)
      prefetch(tile_of(cache, *run), head_dim() * kTileSlots * sizeof(Element));
    take_queries();
    if (group.args.key_bias.values) take_bias_coefficients();
    for (int q = 0; q < group.count; ++q) peaks[q] = group.sink(q);
    const SlotRun* run = begin;
    for (int segment = from; segment < to; segment += kSegment) {
      for (; run < end && run->position - group.base < segment + kSegment; run += kRunsAtOnce)
        score_runs(cache, run, end);
      finish(segment, min(to_, segment + kSegment), peaks);
    }
  }

 private:
  using Element = typename Format::Element;
  static constexpr int kRunVectors = kTileSlots / kLanes;
  static constexpr int kRunsAtOnce = kMaxTileVectors / kRunVectors;

  struct KeyTile {
    const uint16_t* keys;  // [head_dim][kTileSlots]
    const float* scales;
    const Element* next;  // the tile to prefetch
  };

  int head_dim() const { return group_->args.cache.head_dim; }

  static const Element* tile_of(const HeadCache<Element>& cache, const SlotRun& run) {
    return cache.key(round_down(run.slot, kTileSlots));
  }

  int place(int q, int channel) const {
    return (q / kTileQueries * head_dim() + channel) * kTileQueries + q % kTileQueries;
  }

  void take_queries() {
    const float scale = group_->args.scale;
    for (int q = 0; q < group_->count; ++q) {
      const float* given = group_->args.queries.data + group_->offsets[q];
      float* taken = queries_ + place(q, 0);
      for (int i = 0, size = head_dim(); i < size; ++i) taken[i * kTileQueries] = given[i] * scale;
    }
  }

  void score_runs(const HeadCache<Element>& cache, const SlotRun* runs, const SlotRun* end) {
    const int left = static_cast<int>(end - runs);
    KeyTile tiles[kRunsAtOnce];
    for (int t = 0; t < kRunsAtOnce; ++t) {
      const SlotRun &run = runs[min(t, left - 1)], &next = runs[min(t + kRunsAtOnce, left - 1)];
      tiles[t] = {Format::as_f16(tile_of(cache, run), head_dim() * kTileSlots, staged_[t]),
                  cache.key_scale(round_down(run.slot, kTileSlots)), tile_of(cache, next)};
      prefetch(cache.key_scale(round_down(next.slot, kTileSlots)), kTileSlots * sizeof(float));
    }
    each_query_tile(group_->count, [&]<int Queries>(int first) {
      constexpr int kRuns = tile_vectors(Queries) / kRunVectors;
      for (int t = 0; t < min(kRunsAtOnce, left); t += kRuns)
        score_tile<Queries, kRuns>(first, tiles + t, runs + t, left - t);
    });
  }

  // Completes a segment's scores while they are cached.
  void finish(int from, int to, float* peaks) {
    if (group_->args.key_bias.values)
      restore_key_bias(max(from, round_down(group_->begins[0], kTileSlots)), to);
    for (int q = 0; q < group_->count; ++q) {
      float* own = scores_.at(q, from);
      for (int i = from; i < min(to, group_->begins[q]); ++i) own[i - from] = -kInfinity;
      for (int i = max(from, group_->ends[q]); i < to; ++i) own[i - from] = -kInfinity;
      if (const float peak = maximum(own, to - from); peak > peaks[q]) peaks[q] = peak;
    }
  }

  // Scores whole tiles of slots and keeps the runs' own lanes. The others may hold anything.
  template <int Queries, int Runs>
  [[gnu::noinline]] void score_tile(int first, const KeyTile* tiles, const SlotRun* runs,
                                    int run_count) {
    const float* queries = queries_ + place(first, 0);
    Chains<Queries, Runs * kRunVectors> chains;
    chains.extend(
        0, head_dim(),
        [&](int q, size_t i) SAMEBIT_INLINE { return queries[i * kTileQueries + q]; },
        [&](size_t i, int v) SAMEBIT_INLINE {
          const KeyTile& tile = tiles[v / kRunVectors];
          if (v % kRunVectors == 0) __builtin_prefetch(tile.next + i * kTileSlots);
          return load_f16(tile.keys + i * kTileSlots + v % kRunVectors * kLanes);
        });
    SAMEBIT_UNROLL
    for (int t = 0; t < Runs; ++t) {
      if (t >= run_count) return;
      const int at = runs[t].position - group_->base;
      const int begin = max(0, from_ - at), end = min(runs[t].count, to_ - at);
      const bool whole = end - begin == kTileSlots && at % kTileSlots == 0;
      float lanes[Queries][kTileSlots];
      float* const out = whole ? scores_.at(first, at) : lanes[0];
      const size_t stride = whole ? kSegment : kTileSlots;
      Chains<Queries, kRunVectors>::each([&](int q, int v) SAMEBIT_INLINE {
        store(out + q * stride + v * kLanes,
              chains.sums[q][t * kRunVectors + v] * load(tiles[t].scales + v * kLanes));
      });
      if (whole) [[likely]]
        continue;
      for (int q = 0; q < Queries; ++q) {
        for (int i = begin; i < end; ++i)
          *scores_.at(first + q, at + i) = lanes[q][runs[t].slot % kTileSlots + i];
      }
    }
  }

  // A query's product with the rotated bias is a sum over the position's cosines and sines.
  void take_bias_coefficients() {
    const int half = head_dim() / 2;
    const float* bias = group_->args.key_bias.values + group_->head * head_dim();
    for (int q = 0; q < group_->count; ++q) {
      for (int i = 0; i < half; ++i) {
        const float a = queries_[place(q, i)], b = queries_[place(q, half + i)];
        coefficients_[place(q, i)] = a * bias[i] + b * bias[half + i];
        coefficients_[place(q, half + i)] = b * bias[i] - a * bias[half + i];
      }
    }
  }

  void restore_key_bias(int from, int to) {
    for (int at = from; at < to; at += kMaxTileVectors * kLanes) {
      each_query_tile(group_->count, [&]<int Queries>(int first) {
        constexpr int kVectors = tile_vectors(Queries);
        for (int v = 0; v < kMaxTileVectors; v += kVectors)
          bias_tile<Queries, kVectors>(first, at + v * kLanes, to);
      });
    }
  }

  template <int Queries, int Vectors>
  [[gnu::noinline]] void bias_tile(int first, int at, int to) {
    const float *queries = coefficients_ + place(first, 0), *rotations[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      rotations[v] = rotation_at(group_->args.key_bias, head_dim(),
                                 group_->base + min(at + v * kLanes, to - kLanes));
    }
    Chains<Queries, Vectors> chains;
    chains.extend(
        0, head_dim(),
        [&](int q, size_t i) SAMEBIT_INLINE { return queries[i * kTileQueries + q]; },
        [&](size_t i, int v) SAMEBIT_INLINE { return load(rotations[v] + i * kTileSlots); });
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      if (at + v * kLanes >= to) return;
      float* scores = scores_.at(first + q, at + v * kLanes);
      store(scores, load(scores) + chains.sums[q][v]);
    });
  }

  const QueryGroup* group_;
  Scores scores_;
  int from_, to_;
  alignas(64) float queries_[kGroupQueries * kLargestHeadDim];  // [tile][channel][kTileQueries]
  alignas(64) float coefficients_[kGroupQueries * kLargestHeadDim];  // the same
  alignas(64) uint16_t staged_[kRunsAtOnce][(kLargestHeadDim + 2) * kTileSlots];
};

}  // namespace samebit::SAMEBIT_ISA
