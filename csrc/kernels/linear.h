// out = x W^T + bias: how a product is shared among threads. The tiles hold its arithmetic.
#pragma once

#include "kernels/float_tiles.h"
#include "kernels/int8_tiles.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kTasksPerThread = 8;

template <class Tiles>
void run_linear_task(const LinearTask& task, LinearScratch& scratch) {
  const int inputs = task.weight.inputs, at_once = Tiles::panels_at_once(task.rows);
  const int resident =
      max(Tiles::kSliceInputs,
          round_down(kResidentBytes / Tiles::kInputBytes / task.rows, Tiles::kSliceInputs));
  for (int panel = 0; panel < task.panels; ++panel) {
    std::memset(scratch.totals[panel], 0, task.rows * sizeof scratch.totals[0][0]);
  }
  for (int begin = 0; begin < inputs; begin += resident) {
    for (int panel = 0; panel < task.panels; panel += at_once) {
      Tiles::add(task, panel, min(at_once, task.panels - panel), begin,
                 min(inputs, begin + resident), scratch);
    }
  }
}

inline void write_outputs(const LinearTask& task, const Projection& projection,
                          const LinearScratch& scratch) {
  const int outputs = task.weight.outputs, first = task.first_panel * kPanelWidth;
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

template <class Tiles>
void multiply(ThreadPool& pool, Rows x, const Projection* projections, int count) {
  const std::byte* prepared = Tiles::prepare(pool, x, pool.shared_scratch(Tiles::prepared_bytes(x)));
  const auto panels_of = [&](int i) {
    return ceil_div(projections[i].weight->outputs, kPanelWidth);
  };
  int all_panels = 0, groups = 0;
  for (int i = 0; i < count; ++i) all_panels += panels_of(i);
  const int row_parts = ceil_div(x.count, kTaskRows);
  const int fair_share = all_panels * row_parts / (pool.size() * kTasksPerThread);
  const int group_panels =
      round_up(clamp(fair_share, 1, kTaskPanels), Tiles::panels_at_once(x.count));
  for (int i = 0; i < count; ++i) groups += ceil_div(panels_of(i), group_panels);

  pool.run(row_parts * groups, sizeof(LinearScratch), [&](int index, std::byte* room) {
    int matrix = 0, panel = index % groups * group_panels;
    for (; panel >= panels_of(matrix); ++matrix) panel -= round_up(panels_of(matrix), group_panels);
    const int first_row = part_start(x.count, row_parts, index / groups);
    const LinearTask task{
        .weight = *projections[matrix].weight,
        .x = prepared,
        .all_rows = x.count,
        .first_row = first_row,
        .rows = part_start(x.count, row_parts, index / groups + 1) - first_row,
        .first_panel = panel,
        .panels = min(group_panels, panels_of(matrix) - panel),
    };
    LinearScratch& scratch = *reinterpret_cast<LinearScratch*>(room);
    run_linear_task<Tiles>(task, scratch);
    write_outputs(task, projections[matrix], scratch);
  });
}

inline void linear(ThreadPool& pool, Rows x, const Projection* projections, int count) {
  const bool is_int8 = projections[0].weight->type == WeightType::kInt8;
  (is_int8 ? multiply<Int8Tiles> : multiply<FloatTiles>)(pool, x, projections, count);
}

}  // namespace samebit::SAMEBIT_ISA
