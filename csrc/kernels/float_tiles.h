// Products with floating-point weights. Each output is a chain over one segment of inputs at a
// time, and then total = fma(scale, segment, total), in order. The rest is about caches.
#pragma once

#include "kernels/coded.h"
#include "kernels/linear_task.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kTileRows = kAccumulators / 2;
// With this few rows a tile spans two panels, or it would have too few chains to hide their
// latency.
constexpr int kWideTileRows = 2;

// One segment of a panel.
struct Slice {
  const std::byte* lines;
  const float* scales;  // [kPanelWidth], or null for ones
};

// before(i) is called ahead of each four lines, to prefetch.
template <class Format, int RowCount, int Panels, class Before>
SAMEBIT_INLINE inline void add_tile(const float* x, const Slice* slices, int depth, float* totals,
                                    const Before& before) {
  Chains<RowCount, 2 * Panels> chains;
  const auto extend = [&]<int Lines>(int first) SAMEBIT_INLINE {
    SAMEBIT_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const auto use = [&](int i, Vec left, Vec right) SAMEBIT_INLINE {
        SAMEBIT_UNROLL
        for (int r = 0; r < RowCount; ++r) {
          const Vec factor = splat((x + first)[r * kSegment + (i - first)]);
          chains.sums[r][2 * p] = fma(factor, left, chains.sums[r][2 * p]);
          chains.sums[r][2 * p + 1] = fma(factor, right, chains.sums[r][2 * p + 1]);
        }
      };
      Format::template widen<Lines>(slices[p].lines, first, use);
    }
  };
  int i = 0;
  for (; i + 4 <= depth; i += 4) {
    before(i);
    extend.template operator()<4>(i);
  }
  if constexpr (requires { typename Format::Element; }) {
    for (; i < depth; ++i) extend.template operator()<1>(i);
  }
  chains.each([&](int r, int v) SAMEBIT_INLINE {
    const float* scales = slices[v / 2].scales;
    const Vec scale = scales ? load(scales + v % 2 * kLanes) : splat(1.0f);
    float* total = total_at(totals, r, v);
    store(total, fma(scale, chains.sums[r][v], load(total)));
  });
}

// For few rows: weights come straight from memory, and widen in registers.
template <class Format, int RowCount, int Panels>
[[gnu::noinline]] void stream_tile(const float* x, const Slice* slices, int depth, float* totals) {
  constexpr int kQuadBytes = Format::offset(kSegment) / (kSegment / 4);
  add_tile<Format, RowCount, Panels>(x, slices, depth, totals, [&](int i) SAMEBIT_INLINE {
    SAMEBIT_UNROLL
    for (int p = 0; p < Panels; ++p)
      prefetch<kQuadBytes>(slices[p].lines + kPrefetchBytes + size_t(i / 4) * kQuadBytes);
  });
}

// For many rows: the weights were widened once. Meanwhile the tile fetches a share of those that
// come next, and the activations of the next tile.
constexpr int kTilePrefetchBytes = kSegment / 4 * kCacheLine;

template <int RowCount>
[[gnu::noinline]] void widened_tile(const float* x, Slice slice, int depth, float* totals,
                                    const std::byte* next_weights) {
  add_tile<F32, RowCount, 1>(x, &slice, depth, totals, [&](int i) SAMEBIT_INLINE {
    prefetch<kCacheLine>(next_weights + i * (kCacheLine / 4));
#ifdef XPRE
    prefetch<RowCount * 4 * sizeof(float)>(x + RowCount * (kSegment + i));
#endif
  });
}

template <class Format>
[[gnu::noinline]] void widen_slice(const std::byte* lines, int depth, LinearScratch& scratch) {
  each_line<Format>(lines, depth, [&](int i, Vec left, Vec right) SAMEBIT_INLINE {
    store(scratch.widened[i], left);
    store(scratch.widened[i] + kLanes, right);
  });
}

struct FloatTiles {
  static constexpr int kInputBytes = sizeof(float);
  static constexpr int kSliceInputs = kSegment;

  static int panels_at_once(int rows) { return rows <= kWideTileRows ? 2 : 1; }

  static size_t prepared_bytes(Rows x) {
    return x.count == 1 ? 0 : size_t(x.count) * round_up(x.width, kSegment) * sizeof(float);
  }

  // Copies x to [segment][row][kSegment]. A tile then reads its rows at fixed offsets from one
  // pointer, and they cannot all fall into one cache set.
  static const std::byte* prepare(ThreadPool& pool, Rows x, std::byte* room) {
    if (x.count == 1) return reinterpret_cast<const std::byte*>(x.data);
    auto* out = reinterpret_cast<float*>(room);
    for_each_row(pool, x, [&](int row) {
      for (int input = 0; input < x.width; input += kSegment) {
        std::memcpy(out + size_t(input) * x.count + size_t(row) * kSegment, row_at(x, row) + input,
                    min(kSegment, x.width - input) * sizeof(float));
      }
    });
    return room;
  }

  // Adds the inputs from `begin` to `end` to the totals of `panels` of the task's panels.
  static void add(const LinearTask& task, int panel, int panels, int begin, int end,
                  LinearScratch& scratch) {
    const PackedMatrix& weight = task.weight;
    const int segment = min(kSegment, weight.group), at = task.first_panel + panel;
    for (int input = begin; input < end; input += segment) {
      const int depth = min(segment, end - input);
      const float* x = reinterpret_cast<const float*>(task.x) +
                       size_t(round_down(input, kSegment)) * task.all_rows +
                       size_t(task.first_row) * kSegment + input % kSegment;
      const bool alike = weight.type != WeightType::kCodedBf16 ||
                         !(uncoded_at(weight, at, input) || uncoded_at(weight, at + panels - 1, input));
      if (panels == 2 && alike) {
        with_lines(weight, at, input, [&]<class Format>(const std::byte* lines) {
          const Slice slices[] = {{lines, scales_at(weight, at, input)},
                                  {lines + weight.panel_bytes, scales_at(weight, at + 1, input)}};
          with_constant<kWideTileRows>(task.rows, [&]<int RowCount> {
            stream_tile<Format, RowCount, 2>(x, slices, depth, scratch.totals[panel][0]);
          });
        });
        continue;
      }
      for (int p = 0; p < panels; ++p) {
        with_lines(weight, at + p, input, [&]<class Format>(const std::byte* lines) {
          const Slice slice{lines, scales_at(weight, at + p, input)};
          float* totals = scratch.totals[panel + p][0];
          if (task.rows <= kStreamRows) {
            return with_constant<kStreamRows>(task.rows, [&]<int RowCount> {
              stream_tile<Format, RowCount, 1>(x, &slice, depth, totals);
            });
          }
          const std::byte* next = input + depth < end
                                      ? lines + Format::offset(depth)
                                      : lines_at<Format>(weight, at + p + 1, begin);
          widen_slice<Format>(lines, depth, scratch);
          add_widened(x, task.rows, {reinterpret_cast<std::byte*>(scratch.widened), slice.scales},
                      depth, totals, next, Format::offset(kSegment));
        });
      }
    }
  }

 private:
  static constexpr int kStreamRows = kTileRows;

  static void add_widened(const float* x, int rows, Slice slice, int depth, float* totals,
                          const std::byte* next, int next_bytes) {
    each_tile<kTileRows>(rows, [&]<int RowCount>(int tile, int row) {
      widened_tile<RowCount>(x + row * kSegment, slice, depth, totals + row * kPanelWidth,
                             next + min(tile * kTilePrefetchBytes, next_bytes));
    });
  }
};

}  // namespace samebit::SAMEBIT_ISA
