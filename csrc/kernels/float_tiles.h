// Matrix products with floating-point weights. Each output is an FMA chain over one segment of
// inputs at a time, and then total = fma(scale, segment, total), in order. The tiling affects only
// speed.
#pragma once

#include "kernels/compressed.h"
#include "kernels/linear_task.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kTileRows = kAccumulators / 2;
// With few rows a tile spans several panels, or it would have too few chains to hide their latency.
// Where registers allow, so does a step with some drafts, since two streams read memory faster.
constexpr int kWideTileRows = kTileRows >= 12 ? kTileRows / 2 : 2;
constexpr int wide_panels(int rows) {
  return rows > kWideTileRows ? 1 : rows <= kWideTileRows / 3 || rows == 1 ? 4 : 2;
}
// The rows of a tile that also stores its widened weights, which takes extra registers.
constexpr int kWideningRows = kTileRows * 2 / 3;

// One segment of a panel, or of several neighbours.
struct Slice {
  const std::byte* lines;
  const float* scales;  // [kPanelWidth], or null for ones
  int depth;
  size_t panel_bytes = 0, panel_scales = 0;
};

// `before` is as for each_line, and keep(line, left, right) receives the widened weights.
template <class Format, int RowCount, int Panels, class Before, class Keep>
SAMEBIT_INLINE inline void add_tile(const float* x, const Slice& slice, float* totals,
                                    const Before& before, const Keep& keep) {
  Chains<RowCount, 2 * Panels> chains;
  Format::each_line(slice.lines, slice.panel_bytes, Panels, slice.depth, before,
                    [&](int p, size_t i, Vec left, Vec right) SAMEBIT_INLINE {
                      keep(i, left, right);
                      SAMEBIT_UNROLL
                      for (int r = 0; r < RowCount; ++r) {
                        const Vec factor = splat(x[r * kSegment + i]);
                        chains.sums[r][2 * p] = fma(factor, left, chains.sums[r][2 * p]);
                        chains.sums[r][2 * p + 1] = fma(factor, right, chains.sums[r][2 * p + 1]);
                      }
                    });
  const float* scales = slice.scales;
  chains.each([&](int r, int v) SAMEBIT_INLINE {
    const Vec scale =
        scales ? load(scales + v / 2 * slice.panel_scales + v % 2 * kLanes) : splat(1.0f);
    float* total = total_at(totals, r, v);
    store(total, fma(scale, chains.sums[r][v], load(total)));
  });
}

template <class Format, int RowCount, int Panels>
constexpr auto kPrefetch = [](size_t, const std::byte* quad) SAMEBIT_INLINE {
  // Without this barrier, GCC keeps loads in registers and spills the chains.
  if (RowCount > 1) asm volatile("" ::: "memory");
  prefetch(quad + prefetch_distance(Panels), Format::kQuadBytes);
};

constexpr auto kNothing = [](auto...) SAMEBIT_INLINE {};

// For few rows: weights come straight from memory, and widen in registers.
template <class Format, int RowCount, int Panels>
[[gnu::noinline]] void stream_tile(const float* x, const Slice& slice, float* totals) {
  add_tile<Format, RowCount, Panels>(x, slice, totals, kPrefetch<Format, RowCount, Panels>,
                                     kNothing);
}

// For the first tile of many rows: like stream_tile, but it also stores the widened weights for the
// other tiles. Its multiplications hide much of the time that widening would take alone.
template <class Format>
[[gnu::noinline]] void widening_tile(const float* x, const Slice& slice, float* totals,
                                     LinearScratch& scratch) {
  add_tile<Format, kWideningRows, 1>(x, slice, totals, kPrefetch<Format, kWideningRows, 1>,
                                     [&](size_t i, Vec left, Vec right) SAMEBIT_INLINE {
                                       store(scratch.widened[i], left);
                                       store(scratch.widened[i] + kLanes, right);
                                     });
}

template <int RowCount>
[[gnu::noinline]] void widened_tile(const float* x, const Slice& slice, float* totals) {
  add_tile<F32, RowCount, 1>(x, slice, totals, kNothing, kNothing);
}

// Adds a slice of one panel to the totals of all rows.
template <class Format>
void add_slice(const float* x, int rows, const Slice& slice, float* totals,
               LinearScratch& scratch) {
  if (rows <= kTileRows) {
    return with_constant<kTileRows>(
        rows, [&]<int RowCount> { stream_tile<Format, RowCount, 1>(x, slice, totals); });
  }
  widening_tile<Format>(x, slice, totals, scratch);
  const Slice widened{reinterpret_cast<std::byte*>(scratch.widened), slice.scales, slice.depth};
  each_tile<kTileRows>(rows - kWideningRows, [&]<int RowCount>(int, int first) {
    const int row = kWideningRows + first;
    widened_tile<RowCount>(x + row * kSegment, widened, totals + row * kPanelWidth);
  });
}

struct FloatTiles {
  static constexpr int kInputBytes = sizeof(float);
  static constexpr int kSliceInputs = kSegment;

  static int panels_at_once(int rows) { return wide_panels(rows); }

  static size_t prepared_bytes(Rows x) {
    return x.count == 1 ? 0 : size_t(x.count) * round_up(x.width, kSegment) * sizeof(float);
  }

  // Copies x to [segment][row][kSegment]. A tile then reads its rows at fixed offsets from one
  // pointer, and they cannot all fall into one cache set.
  static const std::byte* prepare(ThreadPool& pool, Rows x, const PackedMatrix&,
                                  std::byte* buffer) {
    if (x.count == 1) {
      finish(pool, x);
      return reinterpret_cast<const std::byte*>(row_at(x, 0));
    }
    auto* out = reinterpret_cast<float*>(buffer);
    for_each_row(pool, x, [&](int row) {
      for (int input = 0; input < x.width; input += kSegment) {
        std::memcpy(out + size_t(input) * x.count + size_t(row) * kSegment, row_at(x, row) + input,
                    min(kSegment, x.width - input) * sizeof(float));
      }
    });
    return buffer;
  }

  // Adds the inputs from `begin` to `end` to the totals of `panels` of the task's panels.
  static void add(const LinearTask& task, int panel, int panels, int begin, int end,
                  LinearScratch& scratch) {
    with_format(task.weight,
                [&]<class Format> { add_in<Format>(task, panel, panels, begin, end, scratch); });
  }

 private:
  template <class Format>
  static void add_in(const LinearTask& task, int panel, int panels, int begin, int end,
                     LinearScratch& scratch) {
    const PackedMatrix& weight = task.weight;
    const int segment = min(kSegment, weight.group), at = task.first_panel + panel;
    for (int input = begin; input < end; input += segment) {
      const int depth = min(segment, end - input);
      const float* x = reinterpret_cast<const float*>(task.x) +
                       size_t(round_down(input, kSegment)) * task.all_rows +
                       size_t(task.first_row) * kSegment + input % kSegment;
      bool wide = panels > 1;
      for (int p = 0; p < panels; ++p) wide &= !uncompressed_at(weight, at + p, input);
      if (wide) {
        // Prefetching runs from each panel into the next, so it warms only one of the coming
        // panels.
        for (int p = 1; p < panels && input + depth == end; ++p)
          prefetch(lines_at<Format>(weight, at + panels + p, 0), prefetch_distance(panels));
        const Slice all{lines_at<Format>(weight, at, input), scales_at(weight, at, input), depth,
                        weight.panel_bytes, size_t(weight.groups) * kPanelWidth};
        with_constant<kWideTileRows>(task.rows, [&]<int RowCount> {
          with_constant<wide_panels(RowCount)>(panels, [&]<int Panels> {
            stream_tile<Format, RowCount, Panels>(x, all, scratch.totals[panel][0]);
          });
        });
        continue;
      }
      for (int p = 0; p < panels; ++p) {
        with_lines<Format>(weight, at + p, input, [&]<class Own>(const std::byte* lines) {
          add_slice<Own>(x, task.rows, {lines, scales_at(weight, at + p, input), depth},
                         scratch.totals[panel + p][0], scratch);
        });
      }
    }
  }
};

}  // namespace samebit::SAMEBIT_ISA
