// An encoder's attention: each row sees its whole chunk, in float32 and without a cache.
#pragma once

#include "kernels/query_group.h"

namespace samebit::SAMEBIT_ISA {

// Each task copies its head's keys and values, which this many queries make up for.
constexpr int kEncoderTaskQueries = 6 * kGroupQueries;

// One head of one chunk, in a thread's scratch memory.
class EncoderHead {
 public:
  static size_t scratch_bytes(int rows, int head_dim) {
    const size_t padded = round_up(rows, kSumLanes), width = round_up(head_dim, kLanes);
    return sizeof(float) *
           (padded * (head_dim + width + kGroupQueries + 2) + kGroupQueries * 2 * width);
  }

  EncoderHead(const EncoderAttentionArgs& args, const ChunkView& chunk, int head, float* scratch)
      : args_(args),
        rows_(chunk.rows),
        padded_(round_up(rows_, kSumLanes)),
        head_dim_(args.head_dim),
        width_(round_up(head_dim_, kLanes)),
        offset_(size_t(chunk.first_row) * args.queries.width + head * head_dim_),
        keys_(scratch),
        values_(keys_ + padded_ * head_dim_),
        scores_(values_ + padded_ * width_),
        queries_(scores_ + padded_ * kGroupQueries),
        sums_(queries_ + width_ * kGroupQueries),
        biases_(sums_ + width_ * kGroupQueries) {
    take_keys_and_values();
    if (!args.distance_bias) return;
    const float* own = args.distance_bias + size_t(head) * (2 * args.reach + 1) + args.reach;
    for (int i = 0; i < rows_ + int(padded_); ++i)
      biases_[i] = own[clamp(i - rows_, -args.reach, args.reach)];
  }

  // Attends with `count` queries from row `first` on, at most kGroupQueries.
  void attend(int first, int count) {
    for (int q = 0; q < count; ++q) {
      const float* given = at(args_.queries.data, first + q);
      for (int i = 0; i < head_dim_; i += kLanes)
        store(queries_ + q * width_ + i, load_first(given + i, head_dim_ - i) * splat(args_.scale));
    }
    for (int key = 0; key < rows_; key += kMaxTileVectors * kLanes) {
      each_query_tile(count, [&]<int Queries>(int q) {
        each_strip<Queries>(key, min(rows_, key + kMaxTileVectors * kLanes),
                            [&]<int Vectors>(int at) { score_tile<Queries, Vectors>(q, at); });
      });
    }
    float peaks[kGroupQueries], denominators[kGroupQueries];
    for (int q = 0; q < count; ++q) peaks[q] = bias_and_mask(scores_ + q * padded_, first + q);
    for (int q = 0; q < count; ++q) {
      prefetch_next_head(first + q);
      denominators[q] = weigh(scores_ + q * padded_, peaks[q]);
    }
    std::memset(sums_, 0, count * width_ * sizeof(float));
    for (int from = 0; from < rows_; from += kSegment) {
      each_query_tile(count, [&]<int Queries>(int q) {
        each_strip<Queries>(0, head_dim_,
                            [&]<int Vectors>(int at) { sum_tile<Queries, Vectors>(q, from, at); });
      });
    }
    for (int q = 0; q < count; ++q) {
      for (int i = 0; i < head_dim_; i += kLanes) {
        store_first(at(args_.out, first + q) + i, head_dim_ - i,
                    load(sums_ + q * width_ + i) / splat(denominators[q]));
      }
    }
  }

 private:
  float* at(float* data, size_t row) const { return data + offset_ + row * args_.queries.width; }

  // Calls body.operator()<Vectors>(first lane) for the tiles that cover `begin` to `end`.
  template <int Queries, class Body>
  SAMEBIT_INLINE static void each_strip(int begin, int end, const Body& body) {
    for (int i = begin; i < end; i += tile_vectors(Queries) * kLanes) {
      with_constant<tile_vectors(Queries)>(
          ceil_div(end - i, kLanes), [&]<int Vectors> { body.template operator()<Vectors>(i); });
    }
  }

  // Keys become [position / kLanes][channel][kLanes], and values [position][width].
  void take_keys_and_values() {
    const int whole = round_down(rows_, kLanes);
    std::memset(keys_ + size_t(whole) * head_dim_, 0,
                (padded_ - whole) * head_dim_ * sizeof(float));
    for (int row = 0; row < rows_; ++row) {
      const float *key = at(args_.keys, row), *value = at(args_.values, row);
      float* column = keys_ + size_t(round_down(row, kLanes)) * head_dim_ + row % kLanes;
      SAMEBIT_UNROLL_TWICE
      for (int i = 0; i < head_dim_; ++i) column[i * kLanes] = key[i];
      for (int i = 0; i < head_dim_; i += kLanes)
        store(values_ + row * width_ + i, load_first(value + i, head_dim_ - i));
    }
  }

  template <int Queries, int Vectors>
  [[gnu::noinline]] void score_tile(int first, size_t key) {
    const size_t width = width_, stride = padded_, depth = head_dim_;
    const float *queries = queries_ + first * width, *keys = keys_ + key * depth;
    float* const out = scores_ + first * stride + key;
    Chains<Queries, Vectors> chains;
    chains.extend(
        0, depth, [&](int q, size_t i) SAMEBIT_INLINE { return queries[q * width + i]; },
        [&](size_t i, int v) SAMEBIT_INLINE { return load(keys + (v * depth + i) * kLanes); });
    chains.each([&](int q, int v)
                    SAMEBIT_INLINE { store(out + q * stride + v * kLanes, chains.sums[q][v]); });
  }

  // The thread's next task is most likely that head, and hardware does not foresee its reads.
  SAMEBIT_INLINE void prefetch_next_head(int row) const {
    float* const arrays[] = {args_.queries.data, args_.keys, args_.values, args_.out};
    for (float* data : arrays) prefetch(at(data, row) + head_dim_, head_dim_ * sizeof(float));
  }

  // Finishes the scores of query `row`, and returns their peak.
  float bias_and_mask(float* scores, int row) const {
    for (int i = 0; args_.distance_bias && i < rows_; i += kLanes)
      store(scores + i, load(scores + i) + load(biases_ + rows_ - row + i));
    constexpr float kLaneNumbers[kSumLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    float* const last = scores + padded_ - kSumLanes;
    const Vec used = splat(static_cast<float>(scores + rows_ - last));
    for (int i = 0; i < kSumLanes; i += kLanes)
      store(last + i, if_less(load(kLaneNumbers + i), used, load(last + i), splat(-kInfinity)));
    return maximum(scores, padded_);
  }

  // Turns scores into exp(score - peak), and returns their sum.
  float weigh(float* scores, float peak) const {
    return lane_sum(rows_, [&](int i) SAMEBIT_INLINE {
      const Vec weight = exp(load(scores + i) - splat(peak));
      store(scores + i, weight);
      return weight;
    });
  }

  template <int Queries, int Vectors>
  [[gnu::noinline]] void sum_tile(int first, int from, size_t channel) {
    const size_t width = width_, stride = padded_;
    const float *weights = scores_ + first * stride, *values = values_ + channel;
    float* const sums = sums_ + first * width + channel;
    Chains<Queries, Vectors> chains;
    chains.extend(
        from, min(rows_, from + kSegment),
        [&](int q, size_t i) SAMEBIT_INLINE { return weights[q * stride + i]; },
        [&](size_t i, int v) SAMEBIT_INLINE { return load(values + i * width + v * kLanes); });
    chains.each([&](int q, int v) SAMEBIT_INLINE {
      float* total = sums + q * width + v * kLanes;
      store(total, load(total) + chains.sums[q][v]);
    });
  }

  const EncoderAttentionArgs& args_;
  const int rows_;
  const size_t padded_;
  const int head_dim_;
  const size_t width_, offset_;
  float *const keys_, *const values_, *const scores_, *const queries_, *const sums_;
  float* const biases_;  // by a key's position, less the query's, plus `rows_`
};

inline void encoder_attention(ThreadPool& pool, const EncoderAttentionArgs& args) {
  struct Part {
    int chunk, begin, end;
  };
  const int heads = args.queries.width / args.head_dim;
  const int most_parts = args.chunk_count + args.queries.count / kEncoderTaskQueries;
  auto* const parts = reinterpret_cast<Part*>(pool.shared_scratch(most_parts * sizeof(Part)));
  int count = 0, longest = 0;
  for (int c = 0; c < args.chunk_count; ++c) {
    const int rows = args.chunks[c].rows, own = ceil_div(rows, kEncoderTaskQueries);
    for (int i = 0; i < own; ++i)
      parts[count++] = {c, part_start(rows, own, i), part_start(rows, own, i + 1)};
    longest = max(longest, rows);
  }
  const size_t bytes = EncoderHead::scratch_bytes(longest, args.head_dim);
  const int first = part_start(count * heads, args.parts, args.part);
  const int tasks = part_start(count * heads, args.parts, args.part + 1) - first;
  pool.run(tasks, bytes, [&](int task, std::byte* scratch) {
    const int index = first + task;
    const auto [chunk, begin, end] = parts[index / heads];
    EncoderHead head(args, args.chunks[chunk], index % heads, reinterpret_cast<float*>(scratch));
    for (int row = begin; row < end; row += kGroupQueries)
      head.attend(row, min(kGroupQueries, end - row));
  });
}

}  // namespace samebit::SAMEBIT_ISA
