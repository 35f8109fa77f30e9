// Causal attention over the paged cache.
//
// Every key and value is read from the cache, this step's too, so a row sees the same rounded
// numbers however its context got there. Sums are cut at absolute positions, never at the edges of
// blocks or chunks.
#pragma once

#include "kernels/kv_cache.h"

namespace samebit::SAMEBIT_ISA {

// A query is one head of one row. Those that share a KV head are taken together and share its
// loads.
constexpr int kTaskQueries = 24;
constexpr int kTileQueries = 6;
constexpr int kTileVectors = kAccumulators / kTileQueries;
constexpr int kRunVectors = kTileSlots / kLanes;
constexpr int kTileRuns = kTileVectors / kRunVectors;

// Up to kTaskQueries consecutive queries of one chunk and KV head.
template <class Format>
class AttentionTask {
  using Element = typename Format::Element;

 public:
  static size_t scratch_bytes(const KVLayout& cache, int most_visible) {
    const size_t stride = score_stride(most_visible + kTaskQueries + kSegment);
    return (2 * kTaskQueries * cache.value_width + (kTaskQueries + 1) * stride) * sizeof(float) +
           stride * sizeof(Element*);
  }

  AttentionTask(const AttentionArgs& args, const ChunkView& chunk, int head, int first_query,
                std::byte* scratch)
      : args_(args),
        chunk_(chunk),
        cache_(args.cache, head),
        head_(head),
        width_(args.cache.value_width) {
    const int group = args.queries.width / args.keys.width;
    count_ = min(kTaskQueries, chunk.rows * group - first_query);
    base_ = round_down(max(0, chunk.start + first_query / group + 1 - args.window), kSegment);
    for (int q = 0; q < count_; ++q) {
      const int row = (first_query + q) / group, member = (first_query + q) % group;
      offsets_[q] = size_t(chunk.first_row + row) * args.queries.width +
                    (head * group + member) * args.cache.head_dim;
      begins_[q] = max(0, chunk.start + row + 1 - args.window) - base_;
      ends_[q] = chunk.start + row + 1 - base_;
    }
    stride_ = score_stride(ends_[count_ - 1]);
    queries_ = reinterpret_cast<float*>(scratch);
    totals_ = queries_ + kTaskQueries * width_;
    scores_ = totals_ + kTaskQueries * width_;
    value_scales_ = scores_ + count_ * stride_;
    values_ = reinterpret_cast<const Element**>(value_scales_ + stride_);
  }

  void run() {
    const int head_dim = args_.cache.head_dim;
    const float scale = 1.0f / __builtin_sqrtf(static_cast<float>(head_dim));
    for (int q = 0; q < count_; ++q) {
      for (int i = 0; i < head_dim; ++i)
        queries_[q * width_ + i] = args_.queries.data[offsets_[q] + i] * scale;
    }
    score_keys();
    if (args_.key_bias.values) restore_key_bias();
    float denominators[kTaskQueries];
    for (int q = 0; q < count_; ++q) denominators[q] = weigh(q);
    sum_values();
    for (int q = 0; q < count_; ++q) {
      for (int i = 0; i < head_dim; ++i)
        args_.out[offsets_[q] + i] = totals_[q * width_ + i] / denominators[q];
    }
  }

 private:
  // An odd number of cache lines, so that the queries' scores fall into different cache sets.
  static size_t score_stride(int positions) {
    return (ceil_div(positions, kSumLanes) | 1) * kSumLanes;
  }

  // Runs are not cut at the task's edges, so one may reach outside [0, last end).
  void copy_lanes(const SlotRun& run, const float* tile, float* by_position) const {
    const int at = run.position - base_;
    const float* from = tile + run.slot % kTileSlots;
    const int begin = max(0, -at), end = min(run.count, ends_[count_ - 1] - at);
    if (end - begin == kTileSlots) [[likely]] {
      std::memcpy(by_position + at, from, kTileSlots * sizeof(float));
    } else {
      for (int i = begin; i < end; ++i) by_position[at + i] = from[i];
    }
  }

  // Scores whole tiles of slots and keeps the runs' own lanes. The others may hold anything.
  template <int Queries>
  [[gnu::noinline]] void score_tile(int first, const SlotRun* runs, int run_count, int runs_left) {
    const Element *keys[kTileRuns], *next_keys[kTileRuns];
    const float* scales[kTileRuns];
    for (int t = 0; t < kTileRuns; ++t) {
      const int slot = round_down(runs[min(t, run_count - 1)].slot, kTileSlots);
      keys[t] = cache_.key(slot);
      scales[t] = cache_.key_scale(slot);
      next_keys[t] = cache_.key(runs[min(t + kTileRuns, runs_left - 1)].slot);
    }
    Chains<Queries, kTileVectors> chains;
    chains.extend(queries_ + first * width_, width_, 0, args_.cache.head_dim,
                  [&](int i, Vec* out) SAMEBIT_INLINE {
                    SAMEBIT_UNROLL
                    for (int v = 0; v < kTileVectors; ++v) {
                      if (v % kRunVectors == 0)
                        __builtin_prefetch(next_keys[v / kRunVectors] + i * kTileSlots);
                      out[v] = Format::widen(keys[v / kRunVectors] + i * kTileSlots +
                                             v % kRunVectors * kLanes);
                    }
                  });
    alignas(64) float tile[Queries][kTileRuns * kTileSlots];
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      store(tile[q] + v * kLanes,
            chains.sums[q][v] * load(scales[v / kRunVectors] + v % kRunVectors * kLanes));
    });
    for (int t = 0; t < run_count; ++t) {
      for (int q = 0; q < Queries; ++q)
        copy_lanes(runs[t], tile[q] + t * kTileSlots, scores_ + (first + q) * stride_);
    }
  }

  // How many runs start at or before `position`.
  int runs_through(int position) const {
    int low = 0, high = chunk_.run_count;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (chunk_.runs[middle].position <= position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // Fills scores_, and on the way value_scales_ and values_.
  void score_keys() {
    const int last = ends_[count_ - 1] - 1;
    const int first_run = runs_through(base_ + begins_[0]) - 1,
              end_run = runs_through(base_ + last);
    for (int run = first_run; run < end_run; run += kTileRuns) {
      const SlotRun* runs = chunk_.runs + run;
      const int run_count = min(kTileRuns, end_run - run);
      for (int q = 0; q < count_; q += kTileQueries) {
        with_constant<kTileQueries>(count_ - q, [&]<int Queries> {
          score_tile<Queries>(q, runs, run_count, end_run - run);
        });
      }
      for (int t = 0; t < run_count; ++t) {
        copy_lanes(runs[t], cache_.value_scale(round_down(runs[t].slot, kTileSlots)),
                   value_scales_);
      }
    }
    for (int i = begins_[0]; i <= last; ++i) values_[i] = cache_.value(chunk_.slots[base_ + i]);
  }

  // Adds each query's product with the rotated bias, which is a sum over the position's cosines and
  // sines. Their coefficients take the place of the queries, which have done their work.
  void restore_key_bias() {
    const int head_dim = args_.cache.head_dim, half = head_dim / 2;
    const float* bias = args_.key_bias.values + head_ * head_dim;
    for (float* query = queries_; query < queries_ + count_ * width_; query += width_) {
      for (int i = 0; i < half; ++i) {
        const float a = query[i], b = query[half + i];
        query[i] = a * bias[i] + b * bias[half + i];
        query[half + i] = b * bias[i] - a * bias[half + i];
      }
    }
    const int end = round_up(ends_[count_ - 1], kTileSlots);
    for (int at = round_down(begins_[0], kTileSlots); at < end; at += kTileVectors * kLanes) {
      for (int q = 0; q < count_; q += kTileQueries) {
        with_constant<kTileQueries>(count_ - q,
                                    [&]<int Queries> { bias_tile<Queries>(q, at, end); });
      }
    }
  }

  template <int Queries>
  [[gnu::noinline]] void bias_tile(int first, int at, int end) {
    const int head_dim = args_.cache.head_dim;
    const float* rotations[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      rotations[v] =
          rotation_at(args_.key_bias, head_dim, base_ + min(at + v * kLanes, end - kLanes));
    }
    Chains<Queries, kTileVectors> chains;
    chains.extend(queries_ + first * width_, width_, 0, head_dim,
                  [&](int i, Vec* out) SAMEBIT_INLINE {
                    SAMEBIT_UNROLL
                    for (int v = 0; v < kTileVectors; ++v)
                      out[v] = load(rotations[v] + i * kTileSlots);
                  });
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      float* scores = scores_ + (first + q) * stride_ + at + v * kLanes;
      if (at + v * kLanes < end) store(scores, load(scores) + chains.sums[q][v]);
    });
  }

  // Turns a query's scores into exp(score - maximum) * value scale. Returns the sum of the exps.
  float weigh(int q) {
    float* scores = scores_ + q * stride_;
    const int begin = round_down(begins_[q], kSumLanes), end = round_up(ends_[q], kSumLanes);
    for (int i = begin; i < begins_[q]; ++i) scores[i] = -kInfinity;
    for (int i = ends_[q]; i < end; ++i) scores[i] = -kInfinity;
    const Vec peak = splat(maximum(scores + begin, end - begin));
    return lane_sum(begin, end, [&](int i) SAMEBIT_INLINE {
      const Vec weight = exp(load(scores + i) - peak);
      store(scores + i, weight * load(value_scales_ + i));
      return weight;
    });
  }

  // Adds one segment of positions to some channels of some queries' totals.
  template <int Queries, int Vectors>
  [[gnu::noinline]] void sum_tile(int first, int segment, int channel) {
    const int *begins = begins_ + first, *ends = ends_ + first;
    const int last = ends_[count_ - 1] - 1;
    const auto fetch = [&](int i, Vec* out) SAMEBIT_INLINE {
      const Element* ahead = values_[min(i + kTileSlots, last)] + channel;
      SAMEBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (v * kLanes * sizeof(Element) % 64 == 0) __builtin_prefetch(ahead + v * kLanes);
        out[v] = Format::widen(values_[i] + channel + v * kLanes);
      }
    };
    // A position that a query may not see is skipped, not weighted by zero: 0 * NaN is NaN.
    const auto visible = [&](int q, int i) SAMEBIT_INLINE { return begins[q] <= i && i < ends[q]; };
    const int begin = max(segment, begins[0]), end = min(segment + kSegment, ends[Queries - 1]);
    if (begin >= end) return;
    const int shared_begin = clamp(begins[Queries - 1], begin, end);
    const int shared_end = clamp(ends[0], shared_begin, end);

    const float* weights = scores_ + first * stride_;
    Chains<Queries, Vectors> chains;
    chains.extend(weights, stride_, begin, shared_begin, fetch, visible);
    chains.extend(weights, stride_, shared_begin, shared_end, fetch);
    chains.extend(weights, stride_, shared_end, end, fetch, visible);
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      float* total = totals_ + (first + q) * width_ + channel + v * kLanes;
      store(total, load(total) + chains.sums[q][v]);
    });
  }

  void sum_values() {
    std::memset(totals_, 0, count_ * width_ * sizeof(float));
    for (int segment = 0; segment < ends_[count_ - 1]; segment += kSegment) {
      for (int q = 0; q < count_; q += kTileQueries) {
        with_constant<kTileQueries>(count_ - q, [&]<int Queries> {
          int channel = 0;
          for (; channel + kTileVectors * kLanes <= width_; channel += kTileVectors * kLanes) {
            sum_tile<Queries, kTileVectors>(q, segment, channel);
          }
          for (; channel < width_; channel += kLanes) sum_tile<Queries, 1>(q, segment, channel);
        });
      }
    }
  }

  const AttentionArgs& args_;
  const ChunkView& chunk_;
  const HeadCache<Element> cache_;
  const int head_;
  const int width_;
  int count_;
  int base_;  // positions below count from here: the start of the first segment that is visible
  int begins_[kTaskQueries], ends_[kTaskQueries];  // the positions that each query sees
  size_t offsets_[kTaskQueries];                   // where each query lies in the input and output
  size_t stride_;
  float* queries_;          // [count_][width_], scaled
  float* totals_;           // [count_][width_]
  float* scores_;           // [count_][stride_]
  float* value_scales_;     // [stride_]
  const Element** values_;  // [stride_]
};

template <class Format>
void attend(ThreadPool& pool, const AttentionArgs& args) {
  using Task = AttentionTask<Format>;

  struct Part {
    int chunk, first_query;
  };
  const int group = args.queries.width / args.keys.width;
  auto* parts = reinterpret_cast<Part*>(
      pool.shared_scratch(size_t(args.queries.count) * group * sizeof(Part)));
  int part_count = 0, most_visible = 0;
  for (int c = 0; c < args.chunk_count; ++c) {
    const ChunkView& chunk = args.chunks[c];
    most_visible = max(most_visible, min(args.window, chunk.start + chunk.rows));
    for (int q = 0; q < chunk.rows * group; q += kTaskQueries) parts[part_count++] = {c, q};
  }
  pool.run(
      args.cache.heads * part_count, Task::scratch_bytes(args.cache, most_visible),
      [&](int index, std::byte* scratch) {
        const Part& part = parts[index % part_count];
        Task(args, args.chunks[part.chunk], index / part_count, part.first_query, scratch).run();
      });
}

inline void attention(ThreadPool& pool, const AttentionArgs& args) {
  with_format(args.cache.type, [&]<class Format> {
    write_cache<Format>(pool, args);
    attend<Format>(pool, args);
  });
}

}  // namespace samebit::SAMEBIT_ISA
