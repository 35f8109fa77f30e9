// out = x W^T + bias. Each output is a chain over one segment of inputs at a time, and then
// total = fma(scale, segment, total), in order. Everything else in this file is about caches and
// threads.
#pragma once

#include "kernels/weights.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kTileRows = kAccumulators / 2;
// With this few rows a tile spans two panels, or it would have too few chains to hide their
// latency.
constexpr int kWideTileRows = kLanes == 16 ? 0 : 2;
// From this many rows on, widening a segment of weights once beats widening it in every tile.
constexpr int kWidenOnceRows = 4 * kTileRows;
constexpr int kTaskRows = 264;
constexpr int kTaskPanels = 128 / kPanelWidth;
constexpr int kTasksPerThread = 8;
// How many activations should stay in the second-level cache while panels stream past them.
constexpr int kResidentFloats = 64 * 1024;
constexpr int kPrefetchBytes = 2048;

// Some rows times some panels of one matrix.
struct LinearTask {
  const Projection* projection;
  const float* x;  // [segment][all_rows][kSegment]
  int all_rows;
  int first_row, rows;
  int first_panel, panels;
};

struct LinearScratch {
  float totals[kTaskPanels][kTaskRows][kPanelWidth];
  float widened[kSegment][kPanelWidth];
};

// One segment of one or two neighbouring panels.
template <class Format>
struct Slice {
  const typename Format::Element* lines;
  size_t panel_stride;
  int depth;
  const float* scales;  // [kPanelWidth], or null for ones
  size_t scale_stride;
};

template <class Format, int RowCount, int Panels>
[[gnu::noinline]] void add_tile(const float* x, Slice<Format> slice, float* totals) {
  Chains<RowCount, 2 * Panels> chains;
  chains.extend(x, kSegment, 0, slice.depth, [&](int i, Vec* weights) SAMEBIT_INLINE {
    SAMEBIT_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const auto* line = slice.lines + p * slice.panel_stride + i * kPanelWidth;
      __builtin_prefetch(reinterpret_cast<const char*>(line) + kPrefetchBytes);
      Format::widen(line, weights + 2 * p);
    }
  });
  chains.each([&](int r, int v) SAMEBIT_INLINE {
    float* total = totals + (v / 2 * kTaskRows + r) * kPanelWidth + v % 2 * kLanes;
    const Vec scale = slice.scales
                          ? load(slice.scales + v / 2 * slice.scale_stride + v % 2 * kLanes)
                          : splat(1.0f);
    store(total, fma(scale, chains.sums[r][v], load(total)));
  });
}

template <class Format>
void add_tiles(const float* x, int rows, Slice<Format> slice, float* totals) {
  const int tiles = ceil_div(rows, kTileRows);
  for (int tile = 0, row = 0, next; tile < tiles; ++tile, row = next) {
    next = row + rows / tiles + (tile < rows % tiles);
    with_constant<kTileRows>(next - row, [&]<int RowCount> {
      add_tile<Format, RowCount, 1>(x + row * kSegment, slice, totals + row * kPanelWidth);
    });
  }
}

// Adds one segment to the totals of `panel`, and of the next one too if `wide`.
template <class Format>
void add_segment(const LinearTask& task, int panel, bool wide, int input, LinearScratch& scratch) {
  const PackedMatrix& weight = task.projection->weight;
  const size_t at = task.first_panel + panel, scale_stride = size_t(weight.groups) * kPanelWidth;
  const Slice<Format> slice{
      .lines = line_at<Format>(weight, at, input),
      .panel_stride = size_t(weight.inputs) * kPanelWidth,
      .depth = min(min(kSegment, weight.group), weight.inputs - input),
      .scales = weight.groups
                    ? weight.scales + at * scale_stride + input / weight.group * kPanelWidth
                    : nullptr,
      .scale_stride = scale_stride,
  };
  const float* x = task.x + size_t(round_down(input, kSegment)) * task.all_rows +
                   size_t(task.first_row) * kSegment + input % kSegment;
  float* totals = scratch.totals[panel][0];
  if (wide) {
    with_constant<max(kWideTileRows, 1)>(
        task.rows, [&]<int RowCount> { add_tile<Format, RowCount, 2>(x, slice, totals); });
  } else if (task.rows < kWidenOnceRows) {
    add_tiles(x, task.rows, slice, totals);
  } else {
    for (int i = 0; i < slice.depth; ++i) {
      Vec line[2];
      Format::widen(slice.lines + i * kPanelWidth, line);
      store(scratch.widened[i], line[0]);
      store(scratch.widened[i] + kLanes, line[1]);
    }
    add_tiles(x, task.rows, Slice<F32>{scratch.widened[0], 0, slice.depth, slice.scales, 0},
              totals);
  }
}

inline void write_outputs(const LinearTask& task, const LinearScratch& scratch) {
  const Projection& projection = *task.projection;
  const int outputs = projection.weight.outputs, first = task.first_panel * kPanelWidth;
  const int count = min(task.panels * kPanelWidth, outputs - first);
  for (int row = 0; row < task.rows; ++row) {
    float* out = projection.out + size_t(task.first_row + row) * outputs + first;
    for (int i = 0; i < count; i += kLanes) {
      Vec total = load(scratch.totals[i / kPanelWidth][row] + i % kPanelWidth);
      if (projection.bias) total = total + load_first(projection.bias + first + i, count - i);
      store_first(out + i, count - i, total);
    }
  }
}

template <class Format>
void run_linear_task(const LinearTask& task, LinearScratch& scratch) {
  const int inputs = task.projection->weight.inputs;
  const int segment = min(kSegment, task.projection->weight.group);
  const int resident = max(kSegment, round_down(kResidentFloats / task.rows, kSegment));
  for (int panel = 0; panel < task.panels; ++panel) {
    std::memset(scratch.totals[panel], 0, task.rows * sizeof scratch.totals[0][0]);
  }
  for (int begin = 0; begin < inputs; begin += resident) {
    for (int panel = 0; panel < task.panels;) {
      const bool wide = task.rows <= kWideTileRows && panel + 1 < task.panels;
      for (int input = begin; input < min(inputs, begin + resident); input += segment) {
        add_segment<Format>(task, panel, wide, input, scratch);
      }
      panel += wide ? 2 : 1;
    }
  }
  write_outputs(task, scratch);
}

// Copies x to [segment][row][kSegment]. A tile then reads its rows at fixed offsets from one
// pointer, and they cannot all fall into one cache set.
inline const float* by_segment(ThreadPool& pool, Rows x) {
  if (x.count == 1) return x.data;
  const size_t floats = size_t(x.count) * round_up(x.width, kSegment);
  auto* out = reinterpret_cast<float*>(pool.shared_scratch(floats * sizeof(float)));
  for_each_row(pool, x, [&](int row) {
    for (int input = 0; input < x.width; input += kSegment) {
      std::memcpy(out + size_t(input) * x.count + size_t(row) * kSegment, row_at(x, row) + input,
                  min(kSegment, x.width - input) * sizeof(float));
    }
  });
  return out;
}

inline void linear(ThreadPool& pool, Rows x, const Projection* projections, int count) {
  const float* segments = by_segment(pool, x);
  const auto panels_of = [&](int i) {
    return ceil_div(projections[i].weight.outputs, kPanelWidth);
  };
  int all_panels = 0, groups = 0;
  for (int i = 0; i < count; ++i) all_panels += panels_of(i);
  const int row_parts = ceil_div(x.count, kTaskRows);
  const int fair_share = all_panels * row_parts / (pool.size() * kTasksPerThread);
  const int group_panels =
      round_up(clamp(fair_share, 1, kTaskPanels), x.count <= kWideTileRows ? 2 : 1);
  for (int i = 0; i < count; ++i) groups += ceil_div(panels_of(i), group_panels);

  pool.run(row_parts * groups, sizeof(LinearScratch), [&](int index, std::byte* scratch) {
    int matrix = 0, panel = index % groups * group_panels;
    for (; panel >= panels_of(matrix); ++matrix) panel -= round_up(panels_of(matrix), group_panels);
    const int first_row = part_start(x.count, row_parts, index / groups);
    const LinearTask task{
        .projection = projections + matrix,
        .x = segments,
        .all_rows = x.count,
        .first_row = first_row,
        .rows = part_start(x.count, row_parts, index / groups + 1) - first_row,
        .first_panel = panel,
        .panels = min(group_panels, panels_of(matrix) - panel),
    };
    with_format(task.projection->weight.type, [&]<class Format> {
      run_linear_task<Format>(task, *reinterpret_cast<LinearScratch*>(scratch));
    });
  });
}

}  // namespace samebit::SAMEBIT_ISA
