// Products with 8-bit weights. A group's dot product is an exact integer on any instruction set,
// and then total = fma(dot, weight scale * activation scale, total), in order.
#pragma once

#include "kernels/integer_tiles.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kSliceGroups = 16;
constexpr int kGroupBytes = Int8::offset(kActivationGroup);

template <int RowCount>
[[gnu::noinline]] void int8_tile(const ActivationGroup* x, const std::byte* lines,
                                 const float* scales, int groups, float* totals,
                                 Prefetcher& shared) {
  using Tile = Chains<RowCount, 2>;
  Prefetcher prefetcher = shared;
  for (int group = 0; group < groups; ++group, ++x) {
    prefetcher.step();
    Ints dots[RowCount][2];
    Tile::each([&](int r, int v)
                   SAMEBIT_INLINE { dots[r][v] = splat_int(x[r * kSliceGroups].start); });
    add_dots<false>(dots, UnpackedCodes{lines}, group, 0, kQuads,
                    [&](int r) SAMEBIT_INLINE { return x[r * kSliceGroups].numbers; });
    const float* own = scales + group / (kWeightGroup / kActivationGroup) * kPanelWidth;
    __builtin_prefetch(own + 16 * kPanelWidth + group % 2 * kLanes);
    Tile::each([&](int r, int v) SAMEBIT_INLINE {
      const Vec scale = load(own + v * kLanes) * splat(x[r * kSliceGroups].scale);
      float* total = total_at(totals, r, v);
      store(total, fma(to_floats(dots[r][v]), scale, load(total)));
    });
  }
  shared = prefetcher;
}

struct Int8Tiles {
  static constexpr int kInputBytes = 1;
  static constexpr int kSliceInputs = kSliceGroups * kActivationGroup;

  static int panels_at_once(int) { return 1; }

  static size_t prepared_bytes(Rows x) {
    return size_t(x.count) * ceil_div(x.width, kSliceInputs) *
           sizeof(ActivationGroup[kSliceGroups]);
  }

  // Rounds x into [slice][row][kSliceGroups] groups.
  static const std::byte* prepare(ThreadPool& pool, Rows x, const PackedMatrix&,
                                  std::byte* buffer) {
    for_each_row(pool, x, [&](int row) {
      round_activations(
          row_at(x, row), x.width, [&](int input, const int8_t* numbers, float scale) {
            auto& out = reinterpret_cast<ActivationGroup*>(buffer)[index(x.count, row, input)];
            out.start = -kWeightOffset * sum_of<kActivationGroup>(numbers), out.scale = scale;
            std::memcpy(out.numbers, numbers, kActivationGroup);
          });
    });
    return buffer;
  }

  static void add(const LinearTask& task, int panel, int, int begin, int end,
                  LinearScratch& scratch) {
    const int at = task.first_panel + panel;
    Prefetcher prefetcher(lines_at<Int8>(task.weight, at, begin), kSliceGroups * kGroupBytes,
                          kSliceGroups * ceil_div(task.rows, kDotTileRows));
    for (int input = begin; input < end; input += kSliceInputs) {
      const auto* x = reinterpret_cast<const ActivationGroup*>(task.x) +
                      index(task.all_rows, task.first_row, input);
      const int groups = ceil_div(min(kSliceInputs, end - input), kActivationGroup);
      const std::byte* lines = lines_at<Int8>(task.weight, at, input);
      const float* scales = scales_at(task.weight, at, input);
      each_tile<kDotTileRows>(task.rows, [&]<int RowCount>(int, int row) {
        int8_tile<RowCount>(x + row * kSliceGroups, lines, scales, groups,
                            scratch.totals[panel][row], prefetcher);
      });
    }
  }

 private:
  static size_t index(int rows, int row, int input) {
    return (size_t(input / kSliceInputs) * rows + row) * kSliceGroups +
           input % kSliceInputs / kActivationGroup;
  }
};

}  // namespace samebit::SAMEBIT_ISA
