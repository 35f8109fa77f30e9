// Reads rows back out of a matrix's panels, so that tied embeddings need no second copy.
#pragma once

#include "kernels/compressed.h"
#include "kernels/int16.h"
#include "kernels/int8.h"

namespace samebit::SAMEBIT_ISA {

inline void read_row(const PackedMatrix& table, int output, float* out) {
  if (table.type == WeightType::kIntegers) return read_integers(table, output, out);
  if (table.type == WeightType::kInt16) return read_int16(table, output, out);
  if (table.type == WeightType::kInt8) {
    for (int input = 0; input < table.inputs; ++input)
      out[input] = int8_weight(table, output, input);
    return;
  }
  with_format(table, [&]<class Format> {
    for (int input = 0; input < table.inputs; input += kSegment) {
      const auto take = [&](size_t i, Vec left, Vec right) {
        float line[kPanelWidth];
        store(line, left);
        store(line + kLanes, right);
        out[input + i] = line[output % kPanelWidth];
      };
      with_lines<Format>(table, output / kPanelWidth, input,
                         [&]<class Own>(const std::byte* lines) {
                           each_line<Own>(lines, min(kSegment, table.inputs - input), take);
                         });
    }
  });
}

inline void read_panel(const PackedMatrix& matrix, int panel, float* rows) {
  const size_t width = matrix.inputs;
  if (matrix.type >= WeightType::kInt8) {
    for (int lane = 0; lane < kPanelWidth; ++lane)
      read_row(matrix, panel * kPanelWidth + lane, rows + lane * width);
    return;
  }
  with_format(matrix, [&]<class Format> {
    for (int input = 0; input < matrix.inputs; input += kSegment) {
      float lines[kSegment][kPanelWidth];
      const int depth = min(kSegment, matrix.inputs - input);
      const auto take = [&](size_t i, Vec left, Vec right) {
        const float* scales = scales_at(matrix, panel, input + static_cast<int>(i));
        store(lines[i], scales ? left * load(scales) : left);
        store(lines[i] + kLanes, scales ? right * load(scales + kLanes) : right);
      };
      with_lines<Format>(matrix, panel, input, [&]<class Own>(const std::byte* stored) {
        each_line<Own>(stored, depth, take);
      });
      for (int lane = 0; lane < kPanelWidth; ++lane) {
        for (int i = 0; i < depth; ++i) rows[lane * width + input + i] = lines[i][lane];
      }
    }
  });
}

inline void embed(ThreadPool& pool, const PackedMatrix& table, const int* token_ids, Rows out) {
  for_each_row(pool, out, [&](int row) { read_row(table, token_ids[row], row_at(out, row)); });
}

}  // namespace samebit::SAMEBIT_ISA
