// The first half of attention: each query times each key that it may see.
#pragma once

#include "kernels/query_group.h"

namespace samebit::SAMEBIT_ISA {

// It is a thread's scratch memory too, so it is made in place and never initialised.
template <class Format>
class KeyScorer {
 public:
  // Fills the scores of the positions from `from`, a segment's start, to `to`, and gives each
  // query's largest. Those that a query may not see are -infinity, up to a multiple of 16.
  void score(const QueryGroup& group, int from, int to, Scores scores, float* peaks) {
    group_ = &group, scores_ = scores, from_ = from, to_ = round_up(to, kTileSlots);
    const int first = max(from, group.begins[0]);
    const auto [begin, end] = group.runs(first, to);
    const HeadCache<Element> cache(group.args.cache, group.head);
    for (const SlotRun* run = begin; run < end && run < begin + kRunsAtOnce; ++run)
      prefetch(tile_of(cache, *run), head_dim() * kTileSlots * sizeof(Element));
    take_queries();
    for (const SlotRun* run = begin; run < end; run += kRunsAtOnce) score_runs(cache, run, end);
    if (group.args.key_bias.values) restore_key_bias(round_down(first, kTileSlots));
    for (int q = 0; q < group.count; ++q) {
      float* own = scores.of(q);
      for (int i = from; i < min(to_, group.begins[q]); ++i) own[i] = -kInfinity;
      for (int i = max(from, group.ends[q]); i < to_; ++i) own[i] = -kInfinity;
      peaks[q] = maximum(own + from, to_ - from);
    }
  }

 private:
  using Element = typename Format::Element;
  static constexpr int kRunVectors = kTileSlots / kLanes;
  static constexpr int kRunsAtOnce = kMostTileVectors / kRunVectors;

  struct KeyTile {
    const uint16_t* keys;  // [head_dim][kTileSlots]
    const float* scales;
    const Element* next;  // to fetch meanwhile
  };

  int head_dim() const { return group_->args.cache.head_dim; }

  static const Element* tile_of(const HeadCache<Element>& cache, const SlotRun& run) {
    return cache.key(round_down(run.slot, kTileSlots));
  }

  float& query_at(int q, int channel) {
    return queries_[(q / kTileQueries * head_dim() + channel) * kTileQueries + q % kTileQueries];
  }

  void take_queries() {
    const float scale = 1.0f / __builtin_sqrtf(static_cast<float>(head_dim()));
    for (int q = 0; q < group_->count; ++q) {
      const float* given = group_->args.queries.data + group_->offsets[q];
      float* taken = &query_at(q, 0);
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
      prefetch(cache.key_scale(round_down(next.slot, kTileSlots)), 2 * kTileSlots * sizeof(float));
    }
    each_query_tile(group_->count, [&]<int Queries>(int first) {
      constexpr int kRuns = tile_vectors(Queries) / kRunVectors;
      for (int t = 0; t < min(kRunsAtOnce, left); t += kRuns)
        score_tile<Queries, kRuns>(first, tiles + t, runs + t, left - t);
    });
  }

  // Scores whole tiles of slots and keeps the runs' own lanes. The others may hold anything.
  template <int Queries, int Runs>
  [[gnu::noinline]] void score_tile(int first, const KeyTile* tiles, const SlotRun* runs,
                                    int run_count) {
    const float* queries = &query_at(first, 0);
    Chains<Queries, Runs * kRunVectors> chains;
    chains.extend(
        0, head_dim(), [&](int q, size_t i) SAMEBIT_INLINE { return queries[i * kTileQueries + q]; },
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
      const bool whole = end - begin == kTileSlots;
      float lanes[Queries][kTileSlots];
      float* const out = whole ? scores_.of(first) + at : lanes[0];
      const size_t stride = whole ? scores_.stride : kTileSlots;
      Chains<Queries, kRunVectors>::each([&](int q, int v) SAMEBIT_INLINE {
        store(out + q * stride + v * kLanes,
              chains.sums[q][t * kRunVectors + v] * load(tiles[t].scales + v * kLanes));
      });
      if (whole) [[likely]]
        continue;
      for (int q = 0; q < Queries; ++q) {
        std::memcpy(scores_.of(first + q) + at + begin, lanes[q] + runs[t].slot % kTileSlots + begin,
                    (end - begin) * sizeof(float));
      }
    }
  }

  // Adds each query's product with the rotated bias, which is a sum over the position's cosines and
  // sines. Their coefficients take the place of the queries, which have done their work.
  void restore_key_bias(int from) {
    const int half = head_dim() / 2;
    const float* bias = group_->args.key_bias.values + group_->head * head_dim();
    for (int q = 0; q < group_->count; ++q) {
      for (int i = 0; i < half; ++i) {
        const float a = query_at(q, i), b = query_at(q, half + i);
        query_at(q, i) = a * bias[i] + b * bias[half + i];
        query_at(q, half + i) = b * bias[i] - a * bias[half + i];
      }
    }
    for (int at = from; at < to_; at += kMostTileVectors * kLanes) {
      each_query_tile(group_->count, [&]<int Queries>(int first) {
        constexpr int kVectors = tile_vectors(Queries);
        for (int v = 0; v < kMostTileVectors; v += kVectors)
          bias_tile<Queries, kVectors>(first, at + v * kLanes);
      });
    }
  }

  template <int Queries, int Vectors>
  [[gnu::noinline]] void bias_tile(int first, int at) {
    const float *queries = &query_at(first, 0), *rotations[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      rotations[v] = rotation_at(group_->args.key_bias, head_dim(),
                                 group_->base + min(at + v * kLanes, to_ - kLanes));
    }
    Chains<Queries, Vectors> chains;
    chains.extend(
        0, head_dim(), [&](int q, size_t i) SAMEBIT_INLINE { return queries[i * kTileQueries + q]; },
        [&](size_t i, int v) SAMEBIT_INLINE { return load(rotations[v] + i * kTileSlots); });
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      float* scores = scores_.of(first + q) + at + v * kLanes;
      if (at + v * kLanes < to_) store(scores, load(scores) + chains.sums[q][v]);
    });
  }

  const QueryGroup* group_;
  Scores scores_;
  int from_, to_;
  alignas(64) float queries_[kGroupQueries * kLargestHeadDim];  // [tile][channel][kTileQueries]
  alignas(64) uint16_t staged_[kRunsAtOnce][(kLargestHeadDim + 2) * kTileSlots];
};

}  // namespace samebit::SAMEBIT_ISA
