// bfloat16 in a little over 12 bits, without loss. Decoding is bound by the bytes it reads.
//
// A weight's high byte is its sign and most of its exponent, and 512 neighbouring weights hardly
// ever have more than 16 different ones. So the low byte is kept, and the high byte becomes a 4-bit
// index into a table: just what a byte shuffle looks up, with a table for each 16 bytes of a vector.
// A segment that does not fit its tables is kept beside the matrix as plain bfloat16.
#pragma once

#include "kernels/weights.h"

namespace samebit::SAMEBIT_ISA {

// A block is a vector of tables, and then three vectors for each four lines: the indices, the low
// bytes of two lines, and those of the other two.
struct CodedBf16 {
  static constexpr size_t kBlockBytes = (1 + kCodedBlock / 4 * 3) * kVectorBytes;

  static constexpr size_t offset(size_t input) { return input / kCodedBlock * kBlockBytes; }

  static constexpr size_t quad_offset(size_t input) {
    return (1 + input / kCodedBlock + input / 4 * 3) * kVectorBytes;
  }

  template <int Lines, class Use>
  SAMEBIT_INLINE static void widen(const std::byte* lines, int first, const Use& use) {
    static_assert(Lines == 4);
    const std::byte* quad = lines + quad_offset(first);
    const Bytes tables = load_bytes(lines + offset(first)), indices = load_bytes(quad);
    SAMEBIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Bytes high = look_up(tables, half ? high_nibbles(indices) : low_nibbles(indices));
      const Bytes low = load_bytes(quad + (1 + half) * kVectorBytes);
      Vec left, right;
      split_bf16_pairs(zip_first_halves(low, high), left, right);
      use(first + 2 * half, left, right);
      split_bf16_pairs(zip_second_halves(low, high), left, right);
      use(first + 2 * half + 1, left, right);
    }
  }
};

// Codes the eight weights a line that share table number `table`. False if they need a 17th entry.
inline bool code_block(const uint8_t* __restrict plain, int table, uint8_t* __restrict block) {
  constexpr uint8_t kAbsent = 0xFF;
  uint8_t index_of[256];
  std::memset(index_of, kAbsent, sizeof index_of);
  plain += table * kTableBytes;
  block += table * kTableBytes;
  int entries = 0;
  for (int line = 0; line < kCodedBlock; ++line) {
    uint8_t* indices = block + CodedBf16::quad_offset(line) + line % 2 * 8;
    const int half = line % 4 / 2;
    for (int i = 0; i < 8; ++i) {
      const uint8_t low = plain[Bf16::offset(line) + 2 * i];
      const uint8_t high = plain[Bf16::offset(line) + 2 * i + 1];
      if (index_of[high] == kAbsent) [[unlikely]] {
        if (entries == kTableBytes) return false;
        block[entries] = high;
        index_of[high] = static_cast<uint8_t>(entries++);
      }
      indices[i] = half ? static_cast<uint8_t>(indices[i] | index_of[high] << 4) : index_of[high];
      indices[(1 + half) * kVectorBytes + i] = low;
    }
  }
  return true;
}

inline bool code_segment(const std::byte* plain, int depth, std::byte* coded) {
  for (int input = 0; input < depth; input += kCodedBlock) {
    for (int table = 0; table < kVectorBytes / kTableBytes; ++table) {
      if (!code_block(reinterpret_cast<const uint8_t*>(plain + Bf16::offset(input)), table,
                      reinterpret_cast<uint8_t*>(coded + CodedBf16::offset(input)))) {
        return false;
      }
    }
  }
  return true;
}

// The plain lines of a coded matrix's segment, or null if it did fit its tables.
inline const std::byte* uncoded_at(const PackedMatrix& matrix, int panel, int input) {
  return matrix.uncoded[size_t(panel) * ceil_div(matrix.inputs, kSegment) + input / kSegment];
}

// Calls use(i, left, right) for each of `depth` lines, in order.
template <class Format, class Use>
SAMEBIT_INLINE inline void each_line(const std::byte* lines, int depth, const Use& use) {
  int i = 0;
  for (; i + 4 <= depth; i += 4) Format::template widen<4>(lines, i, use);
  if constexpr (requires { typename Format::Element; }) {
    for (; i < depth; ++i) Format::template widen<1>(lines, i, use);
  }
}

// Calls body.operator()<Format>(lines) for one segment of a floating-point matrix, as it is stored.
template <class Body>
SAMEBIT_INLINE inline void with_lines(const PackedMatrix& matrix, int panel, int input,
                                      const Body& body) {
  if (matrix.type != WeightType::kCodedBf16) {
    with_plain_format(matrix.type, [&]<class Format> {
      body.template operator()<Format>(lines_at<Format>(matrix, panel, input));
    });
  } else if (const std::byte* plain = uncoded_at(matrix, panel, input)) {
    body.template operator()<Bf16>(plain);
  } else {
    body.template operator()<CodedBf16>(lines_at<CodedBf16>(matrix, panel, input));
  }
}

}  // namespace samebit::SAMEBIT_ISA
