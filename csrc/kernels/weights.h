// How weights are stored: panels two vectors wide, in the checkpoint's own type.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kPanelWidth = 2 * kLanes;

// A format places an output within one input's line of a panel, and widens such a line exactly.
struct Bf16 {
  using Element = uint16_t;
  static constexpr int place(int output) { return output % kLanes * 2 + output / kLanes; }
  SAMEBIT_INLINE static void widen(const Element* line, Vec* out) {
    load_bf16_pairs(line, out[0], out[1]);
  }
};

struct F16 {
  using Element = uint16_t;
  static constexpr int place(int output) { return output; }
  SAMEBIT_INLINE static void widen(const Element* line, Vec* out) {
    out[0] = load_f16(line);
    out[1] = load_f16(line + kLanes);
  }
};

struct F32 {
  using Element = float;
  static constexpr int place(int output) { return output; }
  SAMEBIT_INLINE static void widen(const Element* line, Vec* out) {
    out[0] = load(line);
    out[1] = load(line + kLanes);
  }
};

struct Fp8 {
  using Element = uint8_t;
  static constexpr int place(int output) { return output; }
  SAMEBIT_INLINE static void widen(const Element* line, Vec* out) {
    out[0] = load_e4m3(line);
    out[1] = load_e4m3(line + kLanes);
  }
};

template <class Body>
void with_format(WeightType type, const Body& body) {
  switch (type) {
    case WeightType::kBf16:
      return body.template operator()<Bf16>();
    case WeightType::kF16:
      return body.template operator()<F16>();
    case WeightType::kFp8:
      return body.template operator()<Fp8>();
    case WeightType::kF32:
      return body.template operator()<F32>();
  }
}

template <class Format>
typename Format::Element* line_at(const PackedMatrix& matrix, int panel, int input) {
  return reinterpret_cast<typename Format::Element*>(matrix.data) +
         (size_t(panel) * matrix.inputs + input) * kPanelWidth;
}

inline void pack(const PackedMatrix& matrix, int first, int count, const std::byte* source) {
  with_format(matrix.type, [&]<class Format> {
    constexpr size_t kBytes = sizeof(typename Format::Element);
    // A segment of one panel at a time, so that the strided writes stay in the first-level cache.
    for (int begin = first, end; begin < first + count; begin = end) {
      const int panel = begin / kPanelWidth;
      end = min(first + count, (panel + 1) * kPanelWidth);
      for (int input = 0; input < matrix.inputs; input += kSegment) {
        const int depth = min(kSegment, matrix.inputs - input);
        for (int output = begin; output < end; ++output) {
          auto* to = line_at<Format>(matrix, panel, input) + Format::place(output % kPanelWidth);
          const std::byte* from =
              source + (size_t(output - first) * matrix.inputs + input) * kBytes;
          for (int i = 0; i < depth; ++i)
            std::memcpy(to + i * kPanelWidth, from + i * kBytes, kBytes);
        }
      }
    }
  });
}

// Reads rows back out of the panels, so that tied embeddings need no second copy.
inline void embed(ThreadPool& pool, const PackedMatrix& table, const int* token_ids, Rows out) {
  with_format(table.type, [&]<class Format> {
    for_each_row(pool, out, [&](int row) {
      const int panel = token_ids[row] / kPanelWidth, output = token_ids[row] % kPanelWidth;
      for (int input = 0; input < table.inputs; ++input) {
        Vec line[2];
        float lanes[kLanes];
        Format::widen(line_at<Format>(table, panel, input), line);
        store(lanes, line[output / kLanes]);
        row_at(out, row)[input] = lanes[output % kLanes];
      }
    });
  });
}

}  // namespace samebit::SAMEBIT_ISA
