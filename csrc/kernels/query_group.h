// The unit of work in attention: queries that share a KV head, and so share its loads.
#pragma once

#include "kernels/kv_cache.h"

namespace samebit::SAMEBIT_ISA {

// A query is one head of one row.
constexpr int kGroupQueries = 48;
constexpr int kTileQueries = 6;
constexpr int kMaxTileVectors = 4;

// A tile with few queries is wider, so that it has enough chains to hide their latency.
constexpr int tile_vectors(int queries) {
  return queries * kMaxTileVectors <= kAccumulators ? kMaxTileVectors : kMaxTileVectors / 2;
}

// Calls body.operator()<Queries>(first query) for each tile.
template <class Body>
SAMEBIT_INLINE inline void each_query_tile(int count, const Body& body) {
  for (int q = 0; q < count; q += kTileQueries) {
    with_constant<kTileQueries>(count - q,
                                [&]<int Queries> { body.template operator()<Queries>(q); });
  }
}

// Up to kGroupQueries consecutive queries of one chunk. Its positions count from `base`, the start
// of the first segment that is visible.
struct QueryGroup {
  QueryGroup(const AttentionArgs& args, const ChunkView& chunk, int head, int first_query)
      : args(args), chunk(chunk), head(head) {
    const int members = args.queries.width / args.keys.width;
    count = min(kGroupQueries, chunk.rows * members - first_query);
    base = round_down(max(0, chunk.start + first_query / members + 1 - args.window), kSegment);
    for (int q = 0; q < count; ++q) {
      const int row = (first_query + q) / members, member = (first_query + q) % members;
      offsets[q] = size_t(chunk.first_row + row) * args.queries.width +
                   (head * members + member) * args.cache.head_dim;
      begins[q] = max(0, chunk.start + row + 1 - args.window) - base;
      ends[q] =
          (args.row_ends ? args.row_ends[chunk.first_row + row] : chunk.start + row + 1) - base;
    }
    end = ends[count - 1];
  }

  float sink(int q) const {
    if (!args.sinks) return -kInfinity;
    return args.sinks[offsets[q] % args.queries.width / args.cache.head_dim];
  }

  // The runs that hold the positions from `from` to `to`. The outer two may reach beyond them.
  struct Runs {
    const SlotRun *begin, *end;
  };
  Runs runs(int from, int to) const { return {run_after(from) - 1, run_after(to - 1)}; }

  const AttentionArgs& args;
  const ChunkView& chunk;
  const int head;
  int count;
  int base;
  int end;
  int begins[kGroupQueries], ends[kGroupQueries];  // the positions that each query sees
  size_t offsets[kGroupQueries];                   // where each lies in the input and the output

 private:
  const SlotRun* run_after(int position) const {
    int low = 0, high = chunk.run_count;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (chunk.runs[middle].position <= base + position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return chunk.runs + low;
  }
};

// [segment][query][kSegment], so that what one segment needs lies together.
struct Scores {
  float* at(int query, int position) const {
    return data + (size_t(position / kSegment) * queries + query) * kSegment + position % kSegment;
  }

  float* data;
  int queries;
};

}  // namespace samebit::SAMEBIT_ISA
