// out = x W^T + bias: divides a matrix product among threads. The tile headers hold its arithmetic.
#pragma once

#include "kernels/linear_task.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kTasksPerThread = 4;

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

// `out_row` maps a row of the input to its row of the output.
template <class OutRow>
void write_outputs(const LinearTask& task, const Projection& projection,
                   const LinearScratch& scratch, const OutRow& out_row) {
  const int outputs = task.weight.outputs, first = task.first_panel * kPanelWidth;
  const int count = min(task.panels * kPanelWidth, outputs - first);
  const auto out_at = [&](int row) {
    return projection.out + size_t(out_row(task.first_row + row)) * outputs + first;
  };
  const float* const bias = projection.bias ? projection.bias + first : nullptr;
  for (int row = 0; row < task.rows; ++row) {
    float* out = out_at(row);
    if (row + 4 < task.rows) prefetch(out_at(row + 4), count * sizeof(float));
    for (unsigned i = 0; i < unsigned(count); i += kLanes) {
      Vec total = load(scratch.totals[i / kPanelWidth][row] + i % kPanelWidth);
      if (bias) total = total + load_first(bias + i, count - i);
      store_first(out + i, count - i, total);
    }
  }
}

template <class Tiles>
void multiply(ThreadPool& pool, Rows x, const Projection* projections, int count) {
  const std::byte* prepared =
      Tiles::prepare(pool, x, *projections->weight, pool.shared_scratch(Tiles::prepared_bytes(x)));
  const auto panels_of = [&](int i) {
    return ceil_div(projections[i].weight->outputs, kPanelWidth);
  };
  int panels = 0;
  for (int i = 0; i < count; ++i) panels += panels_of(i);
  const int row_parts = ceil_div(x.count, kTaskRows), at_once = Tiles::panels_at_once(x.count);
  const int per_task = panels * row_parts / (pool.size() * kTasksPerThread);
  const int most = round_down(clamp(per_task, at_once, kTaskPanels), at_once);
  // The parts are equal, so that the threads finish together. A task may span two matrices.
  const int panel_parts = min(panels, round_up(ceil_div(panels, most), pool.size()));

  pool.run(row_parts * panel_parts, sizeof(LinearScratch), [&](int index, std::byte* buffer) {
    LinearScratch& scratch = *reinterpret_cast<LinearScratch*>(buffer);
    const int row_part = index / panel_parts, first_row = part_start(x.count, row_parts, row_part);
    int begin = part_start(panels, panel_parts, index % panel_parts);
    int end = part_start(panels, panel_parts, index % panel_parts + 1);
    for (int i = 0; end > 0; begin -= panels_of(i), end -= panels_of(i), ++i) {
      if (begin >= panels_of(i)) continue;
      const LinearTask task{
          .weight = *projections[i].weight,
          .x = prepared,
          .all_rows = x.count,
          .first_row = first_row,
          .rows = part_start(x.count, row_parts, row_part + 1) - first_row,
          .first_panel = max(0, begin),
          .panels = min(end, panels_of(i)) - max(0, begin),
      };
      run_linear_task<Tiles>(task, scratch);
      write_outputs(task, projections[i], scratch, [](int row) { return row; });
    }
  });
}

// All experts are one job. A task is some panels of one expert, for all of that expert's rows.
template <class Tiles>
void multiply_experts(ThreadPool& pool, Rows x, const ExpertProjection* experts, int count) {
  const PackedMatrix& first = *experts->projection.weight;
  const std::byte* prepared =
      Tiles::prepare(pool, x, first, pool.shared_scratch(Tiles::prepared_bytes(x)));
  const int panels = ceil_div(first.outputs, kPanelWidth), parts = ceil_div(panels, kTaskPanels);
  pool.run(count * parts, sizeof(LinearScratch), [&](int index, std::byte* buffer) {
    LinearScratch& scratch = *reinterpret_cast<LinearScratch*>(buffer);
    const ExpertProjection& expert = experts[index / parts];
    const int first_panel = index % parts * kTaskPanels;
    for (int part = 0, row_parts = ceil_div(expert.rows, kTaskRows); part < row_parts; ++part) {
      const int begin = part_start(expert.rows, row_parts, part);
      const LinearTask task{
          .weight = *expert.projection.weight,
          .x = prepared,
          .all_rows = x.count,
          .first_row = expert.first_row + begin,
          .rows = part_start(expert.rows, row_parts, part + 1) - begin,
          .first_panel = first_panel,
          .panels = min(kTaskPanels, panels - first_panel),
      };
      run_linear_task<Tiles>(task, scratch);
      write_outputs(task, expert.projection, scratch,
                    [&](int row) { return expert.out_rows[row - expert.first_row]; });
    }
  });
}

template <class Tiles>
constexpr Linear kLinear{multiply<Tiles>, multiply_experts<Tiles>};

}  // namespace samebit::SAMEBIT_ISA
