#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "rounding.h"

namespace samebit {
namespace {

// How much of a matrix is in memory twice while it is finalized.
constexpr size_t kMostDoubledBytes = size_t{1} << 25;

constexpr int kWholeRow = 1 << 30;  // a group that no row outgrows

size_t element_bytes(WeightType type) {
  if (type == WeightType::kFp8 || type == WeightType::kInt8) return 1;
  return type == WeightType::kF32 ? 4 : 2;
}

IntegerLayout layout_of(const IntegerFormat& format) {
  const auto& [bits, group, factor_type, zero, table, has_zero_points, has_offsets, multiplier_bits,
               multiplier_zero] = format;
  IntegerLayout layout{.kind = -1,
                       .bits = bits,
                       .zero = zero,
                       .table = {},
                       .group = group,
                       .factor_type = factor_type,
                       .factor_kinds = has_offsets ? 2 : 1,
                       .has_multipliers = multiplier_bits != 0,
                       .small_bits = has_zero_points ? 4 : multiplier_bits,
                       .multiplier_zero = multiplier_zero};
  require(group >= 16 && kIntegerSegment % group == 0, "a group must divide a segment");
  require(factor_type <= WeightType::kF32, "factors are floats of 16 or 32 bits");
  if (bits == 12 || bits == 16) {
    require(group == kInt16Group && factor_type == WeightType::kBf16 && !has_offsets &&
                !layout.small_bits,
            "int16 has one bfloat16 scale for each 128 inputs");
    return layout;
  }
  require(table.empty() || table.size() == 16, "a table has 16 numbers");
  IntegerKind kind{bits, Decoding::kLessZero, group == 16, has_offsets, bits == 8};
  kind.is_coarse = has_offsets && multiplier_bits && bits <= 4;
  require(!kind.is_coarse || (multiplier_bits == bits + 2 && !multiplier_zero),
          "no kernel reads such multipliers");
  if (has_zero_points) kind.decoding = Decoding::kLessZeroPoint;
  for (size_t i = 0; i < table.size(); ++i) {
    require(!has_zero_points && table[i] >= -128 && table[i] <= 127, "a table holds bytes");
    layout.table[i] = static_cast<int8_t>(table[i]);
    kind.decoding = Decoding::kTable;
    kind.is_wide |= std::abs(table[i]) > 15;
  }
  const IntegerKind* found = std::ranges::find(kIntegerKinds, kind);
  require(found != std::end(kIntegerKinds), "no kernel reads this kind of integers");
  layout.kind = static_cast<int>(found - kIntegerKinds);
  require(zero == (has_offsets || kind.decoding != Decoding::kLessZero ? 0 : 1 << (bits - 1)),
          "the zero is the middle code, unless something else sets it");
  require(group <= kActivationGroup || !(has_offsets || multiplier_bits),
          "offsets and multipliers are for groups of 16 or 32");
  require(group > 16 || multiplier_bits, "groups of 16 need multipliers");
  require(
      !multiplier_bits || (factor_type == WeightType::kF16 && !has_zero_points &&
                           (multiplier_bits == 4 || multiplier_bits == 6 || multiplier_bits == 8)),
      "multipliers have 4, 6 or 8 bits, and factors of float16");
  return layout;
}

// The sum over a row's segments.
template <class OfSegment>
size_t over_segments(int inputs, const OfSegment& of) {
  const int rest = inputs % kIntegerSegment;
  return size_t(inputs / kIntegerSegment) * of(kIntegerSegment) + (rest ? of(rest) : 0);
}

}  // namespace

Matrix::Matrix(const Device& device, WeightType type, int outputs, int inputs,
               std::optional<int> group)
    : kernels_(device.kernels), arena_(device.weights) {
  require(outputs > 0 && inputs > 0 && inputs <= kWholeRow, "a matrix needs a positive shape");
  require(type <= WeightType::kInt8, "these weights need a format");
  require(!group || type == WeightType::kFp8, "only FP8 weights have a choice of groups");
  const bool is_int8 = type == WeightType::kInt8;
  const int length = is_int8 ? kWeightGroup : group.value_or(kWholeRow);
  require(length > 0 && (length % kSegment == 0 || kSegment % length == 0),
          "a group must divide a segment, or be whole segments");
  const size_t width = kernels_.panel_width;
  const size_t lines = is_int8 ? round_up(inputs, kActivationGroup) : inputs;
  packed_ = {
      .data = nullptr,
      .type = type,
      .outputs = outputs,
      .inputs = inputs,
      .panel_bytes = lines * width * element_bytes(type),
      .scales = nullptr,
      .group = length,
      .groups = element_bytes(type) == 1 ? static_cast<int>(ceil_div(inputs, length)) : 0,
      .uncompressed = nullptr,
      .integers = {},
      .segment_bytes = 0,
      .input_order = nullptr,
  };
  const size_t weight_bytes = round_up(panels() * packed_.panel_bytes, 64);
  size_bytes_ = weight_bytes + scale_bytes();
  const auto pages = std::make_shared<Pages>(size_bytes_);
  packed_.data = memory_.emplace_back(pages, pages->data()).get();
  // The tables, once it is compressed.
  if (type == WeightType::kFp8) size_bytes_ += weight_bytes / 32;
  packed_.scales = reinterpret_cast<float*>(packed_.data + weight_bytes);
}

// Integer weights are filled directly in the arena, because finalize would only move them there.
Matrix::Matrix(const Device& device, const IntegerFormat& format, int outputs, int inputs)
    : kernels_(device.kernels), arena_(device.weights), packed_{} {
  require(outputs > 0 && inputs > 0 && inputs <= kWholeRow, "a matrix needs a positive shape");
  const IntegerLayout layout = packed_.integers = layout_of(format);
  require(!layout.has_multipliers || inputs % kIntegerSegment == 0,
          "multipliers need whole segments");
  packed_.type = layout.kind < 0 ? WeightType::kInt16 : WeightType::kIntegers;
  packed_.outputs = outputs, packed_.inputs = inputs;
  packed_.segment_bytes = layout.bytes(kIntegerSegment) * kernels_.panel_width;
  packed_.panel_bytes =
      over_segments(inputs, [&](int some) { return layout.bytes(some); }) * kernels_.panel_width;
  size_bytes_ = panels() * packed_.panel_bytes;
  packed_.data = memory_.emplace_back(arena_->take(size_bytes_)).get();
}

bool Matrix::has_integer_layout() const { return packed_.type > WeightType::kInt8; }

bool Matrix::is_compressible() const {
  return (packed_.type == WeightType::kBf16 || packed_.type == WeightType::kFp8) &&
         inputs() % kCompressedBlock == 0 && packed_.group >= kSegment;
}

size_t Matrix::compressed_panel_bytes() const {
  return inputs() / kCompressedBlock * kernels_.compressed_block_bytes(packed_.type);
}

size_t Matrix::scale_bytes() const {
  return panels() * kernels_.panel_width * packed_.groups * sizeof(float);
}

size_t Matrix::uncompressed_bytes(size_t index) const {
  const size_t input = index % ceil_div(inputs(), kSegment) * kSegment;
  return std::min<size_t>(kSegment, inputs() - input) * kernels_.panel_width *
         element_bytes(packed_.type);
}

size_t Matrix::panels() const { return ceil_div(outputs(), kernels_.panel_width); }

int Matrix::count_rows(int first_output, size_t size, size_t row_size) const {
  require(arena_ != nullptr, "the matrix is finalized");
  require(row_size > 0 && size % row_size == 0, "a matrix is filled with whole rows");
  require(first_output >= 0 && first_output + size / row_size <= size_t(outputs()),
          "the rows lie outside the matrix");
  return static_cast<int>(size / row_size);
}

void Matrix::fill(int first_output, std::span<const std::byte> rows) {
  require(packed_.type < WeightType::kInt8, "integers are not copied in");
  const int count = count_rows(first_output, rows.size(), inputs() * element_bytes(packed_.type));
  kernels_.pack(packed_, first_output, count, rows.data());
}

void Matrix::fill_scales(int first_output, std::span<const float> rows) {
  require(packed_.type == WeightType::kFp8, "only FP8 takes its scales from outside");
  const StrictFloatMode mode;
  const size_t groups = packed_.groups, width = kernels_.panel_width;
  for (int row = 0, count = count_rows(first_output, rows.size(), groups); row < count; ++row) {
    const size_t panel = (first_output + row) / width, lane = (first_output + row) % width;
    for (size_t group = 0; group < groups; ++group) {
      packed_.scales[(panel * groups + group) * width + lane] =
          rows[row * groups + group] * kFp8Factor;
    }
  }
}

void Matrix::fill_integers(int first_output, std::span<const uint8_t> codes,
                           std::span<const std::byte> factors, std::span<const uint8_t> smalls) {
  require(packed_.type == WeightType::kIntegers, "the matrix does not hold integers");
  const IntegerLayout& layout = packed_.integers;
  const size_t rows = count_rows(first_output, codes.size(), inputs());
  const size_t factor_bytes =
      over_segments(inputs(), [&](int n) { return layout.factor_bytes(n); });
  const size_t small_count = over_segments(inputs(), [&](int n) { return layout.smalls(n); });
  require(factors.size() == rows * factor_bytes && smalls.size() == rows * small_count,
          "the factors or the small numbers do not fit the codes");
  for (size_t row = 0; row < rows; ++row) {
    kernels_.pack_integers(packed_, first_output + static_cast<int>(row),
                           {codes.data() + row * inputs(), factors.data() + row * factor_bytes,
                            smalls.data() + row * small_count});
  }
}

void Matrix::order_inputs(std::span<const int32_t> order) {
  require(count_rows(0, order.size(), inputs()) == 1, "an order names each column's input");
  require(std::ranges::all_of(order, [&](int input) { return input >= 0 && input < inputs(); }),
          "an order names an input that the matrix lacks");
  input_order_.assign(order.begin(), order.end());
  packed_.input_order = input_order_.data();
}

void Matrix::fill_quantized(int first_output, std::span<const float> rows) {
  const WeightType type = packed_.type;
  const IntegerLayout& layout = packed_.integers;
  const bool is_int4 = type == WeightType::kIntegers && layout.group == kActivationGroup &&
                       layout.factor_type == WeightType::kBf16 &&
                       kIntegerKinds[layout.kind].decoding == Decoding::kLessZeroPoint;
  require(is_int4 || type == WeightType::kInt8 || type == WeightType::kInt16 || packed_.groups == 1,
          "only int4, int8, int16, and FP8 by row, are made at load");
  const StrictFloatMode mode;
  std::vector<uint8_t> numbers(inputs());
  for (int row = 0, count = count_rows(first_output, rows.size(), inputs()); row < count; ++row) {
    const float* values = &rows[size_t(row) * inputs()];
    require(kernels_.all_finite(values, inputs()), "it holds a NaN or an infinity");
    if (is_int4) {
      kernels_.pack_int4(packed_, first_output + row, values);
    } else if (type == WeightType::kInt8) {
      kernels_.pack_int8(packed_, first_output + row, values);
    } else if (type == WeightType::kInt16) {
      require(kernels_.pack_int16(packed_, first_output + row, values),
              "12 bits hold only what was a bfloat16");
    } else {
      const float scale = kernels_.quantize_fp8(values, inputs(), numbers.data());
      fill(first_output + row, std::as_bytes(std::span(numbers)));
      fill_scales(first_output + row, {&scale, 1});
    }
  }
}

void Matrix::fill_quantized_from(const Matrix& source, int first_output, int count) {
  const PackedMatrix& from = source.packed_for(kernels_);
  const int width = kernels_.panel_width;
  require(!source.arena_ && source.inputs() == inputs(), "the source does not fit the matrix");
  require(first_output >= 0 && first_output % width == 0 && count <= from.outputs - first_output,
          "the rows must start a panel, and lie within the source");
  const StrictFloatMode mode;
  std::vector<float> rows(size_t(width) * inputs());
  for (int done = 0; done < count; done += width) {
    kernels_.read_panel(from, (first_output + done) / width, rows.data());
    const size_t values = size_t(std::min(width, count - done)) * inputs();
    fill_quantized(first_output + done, {rows.data(), values});
  }
  if (from.input_order && first_output == 0) order_inputs(source.input_order_);
}

void Matrix::finalize() {
  require(arena_ != nullptr, "the matrix is finalized");
  if (has_integer_layout()) return arena_.reset();
  size_bytes_ = 0;
  if (!is_compressible() || !compress()) move_to_arena();
  const std::span scales(reinterpret_cast<const std::byte*>(packed_.scales), scale_bytes());
  packed_.scales = reinterpret_cast<float*>(copy_to_arena(scales));
  memory_.erase(memory_.begin());
  arena_ = nullptr;
}

std::byte* Matrix::copy_to_arena(std::span<const std::byte> bytes) {
  size_bytes_ += bytes.size();
  std::byte* block = memory_.emplace_back(arena_->take(bytes.size())).get();
  std::copy(bytes.begin(), bytes.end(), block);
  return block;
}

void Matrix::move_to_arena() {
  const size_t bytes = panels() * packed_.panel_bytes;
  std::byte* block = memory_.emplace_back(arena_->take(bytes)).get();
  for (size_t done = 0; done < bytes; done += kMostDoubledBytes) {
    const size_t count = std::min(kMostDoubledBytes, bytes - done);
    std::copy_n(packed_.data + done, count, block + done);
    Pages::discard(packed_.data + done, count);
  }
  size_bytes_ += bytes, packed_.data = block;
}

bool Matrix::compress() {
  const size_t line_bytes = packed_.panel_bytes / inputs(), segments = ceil_div(inputs(), kSegment);
  const size_t block_bytes = kernels_.compressed_block_bytes(packed_.type);
  const size_t panel_bytes = compressed_panel_bytes();
  const auto compressed = arena_->take(panels() * panel_bytes);
  const size_t at_once = std::max<size_t>(1, kMostDoubledBytes / packed_.panel_bytes);
  for (size_t first = 0; first < panels(); first += at_once) {
    const size_t count = std::min<size_t>(at_once, panels() - first);
    std::vector<std::pair<size_t, std::span<const std::byte>>> uncompressed;
    for (size_t index = first * segments; index < (first + count) * segments; ++index) {
      const size_t panel = index / segments, input = index % segments * kSegment;
      const int depth = static_cast<int>(std::min<size_t>(kSegment, inputs() - input));
      const std::byte* from = packed_.data + panel * packed_.panel_bytes + input * line_bytes;
      std::byte* to =
          compressed.get() + panel * panel_bytes + input / kCompressedBlock * block_bytes;
      if (!kernels_.compress_segment(packed_.type, from, depth, to))
        uncompressed.push_back({index, {from, depth * line_bytes}});
    }
    // In trained weights, one segment in several hundred is incompressible. Many would be slow.
    if (first == 0 && uncompressed.size() > count * segments / 8) {
      Pages::discard(compressed.get(), panels() * panel_bytes);
      return false;
    }
    uncompressed_.resize(panels() * segments);
    for (const auto& [index, lines] : uncompressed) uncompressed_[index] = copy_to_arena(lines);
    Pages::discard(packed_.data + first * packed_.panel_bytes, count * packed_.panel_bytes);
  }
  size_bytes_ += panels() * panel_bytes;
  packed_.data = memory_.emplace_back(compressed).get();
  packed_.panel_bytes = panel_bytes;
  packed_.uncompressed = uncompressed_.data();
  return true;
}

const PackedMatrix& Matrix::packed_for(const KernelSet& kernels) const {
  require(&kernels == &kernels_, "the matrix was packed for another kernel set");
  return packed_;
}

}  // namespace samebit
