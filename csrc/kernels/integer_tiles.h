// Products of integer weights with 8-bit activations. Each group's dot product is an exact integer.
// Within a segment, a chain takes each group's offset and then its dot product:
//
//   chain = fma(offset, activation scale * sum of activations, chain)
//   chain = fma(dot, scale * activation scale, chain)
//
// The segments' chains are added in order. The tiling affects only speed.
#pragma once

#include "kernels/int8.h"
#include "kernels/integers.h"
#include "kernels/linear_task.h"

namespace samebit::SAMEBIT_ISA {

// 32 quantized activations, with the sums that the weight format needs, whole or per half.
struct IntegerActivations {
  int8_t numbers[kActivationGroup];
  float scale;
  union {
    float sum;          // times the scale, for offsets
    int32_t starts[2];  // the dot products' initial values, which cancel the weights' excess
  };
};

// Keeps only the properties of a kind that still matter once its codes are unpacked.
constexpr IntegerKind once_unpacked(IntegerKind kind) {
  return {8, Decoding::kLessZero, kind.has_halves, kind.has_offsets, kind.is_wide};
}

struct UnpackedCodes {
  SAMEBIT_INLINE Bytes operator()(int group, int quad, int v) const {
    return load_words(lines + size_t(group) * kQuads * kWordLineBytes, quad, v);
  }

  const std::byte* lines;
};

// Up to this many rows unpack their weights in registers, straight from memory.
constexpr int kStreamRows = 2;

// A tile of many rows needs all the registers for its dot products. This forces its sums over the
// segment into memory, or the compiler would keep moving them in and out of registers.
template <int RowCount>
SAMEBIT_INLINE inline void hold_in_memory(const void* sums) {
  if constexpr (RowCount > kDotTileRows / 2) asm volatile("" : : "r"(sums) : "memory");
}

// Adds the products of `count` quads of one group. numbers(r) gives the group's activations.
template <bool IsNarrow, int RowCount, class Codes, class Numbers>
SAMEBIT_INLINE inline void add_dots(Ints (&dots)[RowCount][2], const Codes& codes, int group,
                                    int first, int count, const Numbers& numbers) {
  SAMEBIT_UNROLL
  for (int quad = first; quad < first + count; ++quad) {
    const Bytes weights[] = {codes(group, quad, 0), codes(group, quad, 1)};
    SAMEBIT_UNROLL
    for (int r = 0; r < RowCount; ++r) {
      if constexpr (IsNarrow) {
        narrow_dot(dots[r], weights, numbers(r) + 4 * quad);
      } else {
        for (int v = 0; v < 2; ++v) dots[r][v] = dot(dots[r][v], weights[v], numbers(r) + 4 * quad);
      }
    }
  }
}

template <IntegerKind Kind, int RowCount, class Codes>
SAMEBIT_INLINE inline void add_segment(const IntegerActivations* x, const Segment& segment,
                                       const Header& header, const Codes& codes, float* totals,
                                       auto& shared) {
  constexpr int kParts = Kind.has_halves ? 2 : 1, kPartQuads = kQuads / kParts;
  constexpr bool kIsNarrow = kHasNarrowDot && !Kind.is_wide;
  using Tile = Chains<RowCount, 2>;
  const int groups = ceil_div(segment.inputs, kActivationGroup);
  const int group_shift = __builtin_ctz(segment.layout.group * kParts / kActivationGroup);
  auto prefetcher = shared;
  Vec chains[RowCount][2];
  Tile::each([&](int r, int v) SAMEBIT_INLINE { chains[r][v] = splat(0.0f); });
  SAMEBIT_NO_UNROLL
  for (int group = 0; group < groups; ++group, ++x) {
    prefetcher.step();
    SAMEBIT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      hold_in_memory<RowCount>(chains);
      const auto start = [&](int r) SAMEBIT_INLINE {
        return splat_int(Kind.has_offsets ? 0 : x[r * kSegmentGroups].starts[part]);
      };
      Ints dots[RowCount][2];
      Tile::each([&](int r, int v)
                     SAMEBIT_INLINE { dots[r][v] = kIsNarrow ? splat_int(0) : start(r); });
      add_dots<kIsNarrow>(dots, codes, group, part * kPartQuads, kPartQuads,
                          [&](int r) SAMEBIT_INLINE { return x[r * kSegmentGroups].numbers; });
      const auto* factors = header.factors + ((group * kParts + part) >> group_shift);
      Tile::each([&](int r, int v) SAMEBIT_INLINE {
        const IntegerActivations& own = x[r * kSegmentGroups];
        if constexpr (kIsNarrow)
          dots[r][v] = add_multiple(start(r), dots[r][v], as_bytes(splat_int(0x10001)));
        Vec chain = chains[r][v];
        if (Kind.has_offsets)
          chain = fma(load(factors[groups] + v * kLanes), splat(own.sum), chain);
        const Vec scale = load(factors[0] + v * kLanes) * splat(own.scale);
        chains[r][v] = fma(to_floats(dots[r][v]), scale, chain);
      });
    }
  }
  hold_in_memory<RowCount>(chains);
  Tile::each([&](int r, int v) SAMEBIT_INLINE {
    float* total = total_at(totals, r, v);
    store(total, load(total) + chains[r][v]);
  });
  shared = prefetcher;
}

template <IntegerKind Kind, int RowCount>
[[gnu::noinline]] void integer_stream_tile(const IntegerActivations* x, int all_rows,
                                           Segment segment, int count, float* totals) {
  StreamPrefetcher prefetcher(segment.factors, segment.bytes(),
                              ceil_div(segment.inputs, kActivationGroup));
  for (; count > 0; --count, x += all_rows * kSegmentGroups, segment.advance()) {
    alignas(kCacheLine) Header header;
    unpack_header(segment, header);
    add_segment<Kind, RowCount>(x, segment, header, PackedCodes<Kind>(segment, &header), totals,
                                prefetcher);
  }
}

template <IntegerKind Kind>
[[gnu::noinline]] void unpack_codes(const Segment& segment, const Header* header, std::byte* out,
                                    Prefetcher& shared) {
  const PackedCodes<Kind> codes(segment, header);
  const int groups = ceil_div(segment.inputs, kActivationGroup);
  Prefetcher prefetcher = shared;
  for (int group = 0; group < groups; ++group, out += kQuads * kWordLineBytes) {
    prefetcher.step();
    SAMEBIT_UNROLL
    for (int v = 0; v < 2; ++v) {
      Bytes quads[kQuads];
      SAMEBIT_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = codes(group, quad, v);
      SAMEBIT_UNROLL
      for (int quad = 0; quad < kQuads; ++quad)
        store_bytes(out + quad * kWordLineBytes + v * kVectorBytes, quads[quad]);
    }
  }
  shared = prefetcher;
}

template <IntegerKind Kind, int RowCount>
[[gnu::noinline]] void unpacked_tile(const IntegerActivations* x, const Segment& segment,
                                     const Header& header, const std::byte* lines, float* totals,
                                     Prefetcher& prefetcher) {
  add_segment<Kind, RowCount>(x, segment, header, UnpackedCodes{lines}, totals, prefetcher);
}

struct IntegerTiles {
  static constexpr int kInputBytes = 1;
  static constexpr int kSliceInputs = kIntegerSegment;

  static int panels_at_once(int) { return 1; }

  static size_t prepared_bytes(Rows x) {
    return size_t(x.count) * ceil_div(x.width, kIntegerSegment) *
           sizeof(IntegerActivations[kSegmentGroups]);
  }

  // Rounds x into [segment][row][kSegmentGroups] groups.
  static const std::byte* prepare(ThreadPool& pool, Rows x, const PackedMatrix& weight,
                                  std::byte* buffer) {
    const IntegerKind kind = kIntegerKinds[weight.integers.kind];
    const int minus_excess = -excess(weight.integers);
    for_each_row(pool, x, [&](int row) {
      round_activations(
          row_at(x, row), x.width, [&](int input, const int8_t* numbers, float scale) {
            auto& out = reinterpret_cast<IntegerActivations*>(buffer)[index(x.count, row, input)];
            int sums[] = {sum_of<kActivationGroup / 2>(numbers),
                          sum_of<kActivationGroup / 2>(numbers + kActivationGroup / 2)};
            std::memcpy(out.numbers, numbers, kActivationGroup);
            out.scale = scale;
            if (!kind.has_halves) sums[0] += sums[1];
            if (kind.has_offsets) {
              out.sum = out.scale * static_cast<float>(sums[0]);
            } else {
              for (int i = 0; i < 2; ++i) out.starts[i] = minus_excess * sums[i];
            }
          });
    });
    return buffer;
  }

  static void add(const LinearTask& task, int panel, int, int begin, int end,
                  LinearScratch& scratch) {
    with_kind(task.weight.integers, [&]<IntegerKind Kind> {
      if constexpr (!Kind.is_coarse) add_in<Kind>(task, panel, begin, end, scratch);
    });
  }

 private:
  static size_t index(int rows, int row, int input) {
    return (size_t(input / kIntegerSegment) * rows + row) * kSegmentGroups +
           input % kIntegerSegment / kActivationGroup;
  }

  template <IntegerKind Kind>
  static void add_in(const LinearTask& task, int panel, int begin, int end,
                     LinearScratch& scratch) {
    const auto* x = reinterpret_cast<const IntegerActivations*>(task.x) +
                    index(task.all_rows, task.first_row, begin);
    Segment segment(task.weight, task.first_panel + panel, begin);
    int count = ceil_div(end - begin, kIntegerSegment);
    if (task.rows <= kStreamRows) {
      return with_constant<kStreamRows>(task.rows, [&]<int RowCount> {
        integer_stream_tile<Kind, RowCount>(x, task.all_rows, segment, count,
                                            scratch.totals[panel][0]);
      });
    }
    constexpr bool kUnpacks = Kind.bits < 8;
    const int passes = ceil_div(task.rows, kDotTileRows) + kUnpacks;
    Prefetcher prefetcher(segment.factors, segment.bytes(),
                          ceil_div(segment.inputs, kActivationGroup) * passes);
    for (; count > 0; --count, x += task.all_rows * kSegmentGroups, segment.advance()) {
      alignas(kCacheLine) Header header;
      unpack_header(segment, header);
      std::byte* const lines =
          kUnpacks ? reinterpret_cast<std::byte*>(scratch.widened) : segment.codes;
      if (kUnpacks) unpack_codes<Kind>(segment, &header, lines, prefetcher);
      each_tile<kDotTileRows>(task.rows, [&]<int RowCount>(int, int row) {
        unpacked_tile<once_unpacked(Kind), RowCount>(x + row * kSegmentGroups, segment, header,
                                                     lines, scratch.totals[panel][row], prefetcher);
      });
    }
  }
};

}  // namespace samebit::SAMEBIT_ISA
