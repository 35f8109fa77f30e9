// How floating-point weights are stored: panels two vectors wide, in the checkpoint's own type.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

constexpr int kPanelWidth = 2 * kLanes;

// A line is one input's weights for all outputs of a panel. A format says where the line of an
// input starts, and widens lines exactly. For each line of `panels` neighbouring panels, in order,
// each_line calls use(panel, line, left vector, right vector), and ahead of each quad of four lines
// it calls before(line, their address).
template <class Self, class Stored>
struct PlainLines {
  using Element = Stored;
  static constexpr size_t kQuadBytes = 4 * kPanelWidth * sizeof(Element);

  static constexpr int place(int output) { return output; }
  static constexpr size_t offset(size_t input) { return input * kPanelWidth * sizeof(Element); }

  template <class Before, class Use>
  SAMEBIT_INLINE static void each_line(const std::byte* lines, size_t panel_bytes, int panels,
                                       int depth, const Before& before, const Use& use) {
    const auto widen = [&](int p, size_t i) SAMEBIT_INLINE {
      Vec left, right;
      Self::widen_line(reinterpret_cast<const Element*>(lines + p * panel_bytes + offset(i)), left,
                       right);
      use(p, i, left, right);
    };
    const size_t whole = size_t(depth) / 4 * 4;
    for (size_t first = 0; first < whole; first += 4) {
      SAMEBIT_UNROLL
      for (int p = 0; p < panels; ++p) {
        before(first, lines + p * panel_bytes + offset(first));
        SAMEBIT_UNROLL
        for (size_t i = 0; i < 4; ++i) widen(p, first + i);
      }
    }
    SAMEBIT_NO_UNROLL
    for (int i = 0; i < depth % 4; ++i) {
      SAMEBIT_UNROLL
      for (int p = 0; p < panels; ++p) widen(p, whole + i);
    }
  }
};

struct Bf16 : PlainLines<Bf16, uint16_t> {
  static constexpr int place(int output) { return output % kLanes * 2 + output / kLanes; }
  SAMEBIT_INLINE static void widen_line(const Element* line, Vec& left, Vec& right) {
    split_bf16_pairs(load_bytes(line), left, right);
  }
};

struct F16 : PlainLines<F16, uint16_t> {
  SAMEBIT_INLINE static void widen_line(const Element* line, Vec& left, Vec& right) {
    left = load_f16(line);
    right = load_f16(line + kLanes);
  }
};

struct F32 : PlainLines<F32, float> {
  SAMEBIT_INLINE static void widen_line(const Element* line, Vec& left, Vec& right) {
    left = load(line);
    right = load(line + kLanes);
  }
};

struct Fp8 : PlainLines<Fp8, uint8_t> {
  SAMEBIT_INLINE static void widen_line(const Element* line, Vec& left, Vec& right) {
    left = load_e4m3(line);
    right = load_e4m3(line + kLanes);
  }
};

template <class Body>
void with_plain_format(WeightType type, const Body& body) {
  if (type == WeightType::kBf16) return body.template operator()<Bf16>();
  if (type == WeightType::kF16) return body.template operator()<F16>();
  if (type == WeightType::kFp8) return body.template operator()<Fp8>();
  body.template operator()<F32>();
}

// Calls use(line, left vector, right vector) for each of `depth` lines of one panel.
template <class Format, class Use>
SAMEBIT_INLINE inline void each_line(const std::byte* lines, int depth, const Use& use) {
  Format::each_line(
      lines, 0, 1, depth, [](size_t, const std::byte*) SAMEBIT_INLINE {},
      [&](int, size_t i, Vec left, Vec right) SAMEBIT_INLINE { use(i, left, right); });
}

template <class Format>
std::byte* lines_at(const PackedMatrix& matrix, int panel, int input) {
  return matrix.data + panel * matrix.panel_bytes + Format::offset(input);
}

// The scales of a panel's outputs at `input`, or null if the matrix has none.
inline float* scales_at(const PackedMatrix& matrix, int panel, int input) {
  if (!matrix.groups) return nullptr;
  return matrix.scales + (size_t(panel) * matrix.groups + input / matrix.group) * kPanelWidth;
}

inline void pack(const PackedMatrix& matrix, int first, int count, const std::byte* source) {
  with_plain_format(matrix.type, [&]<class Format> {
    constexpr size_t kBytes = sizeof(typename Format::Element);
    // A segment of one panel at a time, so that the strided writes stay in the first-level cache.
    for (int begin = first, end; begin < first + count; begin = end) {
      const int panel = begin / kPanelWidth;
      end = min(first + count, (panel + 1) * kPanelWidth);
      for (int input = 0; input < matrix.inputs; input += kSegment) {
        const int depth = min(kSegment, matrix.inputs - input);
        for (int output = begin; output < end; ++output) {
          std::byte* to =
              lines_at<Format>(matrix, panel, input) + Format::place(output % kPanelWidth) * kBytes;
          const std::byte* from =
              source + (size_t(output - first) * matrix.inputs + input) * kBytes;
          for (int i = 0; i < depth; ++i)
            std::memcpy(to + Format::offset(i), from + i * kBytes, kBytes);
        }
      }
    }
  });
}

}  // namespace samebit::SAMEBIT_ISA
