#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "rounding.h"

namespace samebit {
namespace {

constexpr int kWholeRow = 1 << 30;  // a group that no row outgrows

size_t element_bytes(WeightType type) {
  if (type == WeightType::kFp8 || type == WeightType::kInt8) return 1;
  return type == WeightType::kF32 ? 4 : 2;
}

}  // namespace

Matrix::Matrix(const Device& device, WeightType type, int outputs, int inputs,
               std::optional<int> group)
    : kernels_(device.kernels), arena_(device.weights) {
  require(outputs > 0 && inputs > 0 && inputs <= kWholeRow, "a matrix needs a positive shape");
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
      .misfits = nullptr,
  };
  const size_t weight_bytes = round_up(panels() * packed_.panel_bytes, 64);
  size_bytes_ = weight_bytes + panels() * width * packed_.groups * sizeof(float);
  const auto pages = std::make_shared<Pages>(size_bytes_);
  packed_.data = memory_.emplace_back(pages, pages->data()).get();
  if (type == WeightType::kFp8) size_bytes_ += weight_bytes / 32;  // the tables, once it is coded
  packed_.scales = reinterpret_cast<float*>(packed_.data + weight_bytes);
}

size_t Matrix::panels() const { return ceil_div(outputs(), kernels_.panel_width); }

int Matrix::count_rows(int first_output, size_t size, size_t row_size) const {
  require(arena_ != nullptr, "the matrix is sealed");
  require(row_size > 0 && size % row_size == 0, "a matrix is filled with whole rows");
  require(first_output >= 0 && first_output + size / row_size <= size_t(outputs()),
          "the rows lie outside the matrix");
  return static_cast<int>(size / row_size);
}

void Matrix::fill(int first_output, std::span<const std::byte> rows) {
  require(packed_.type != WeightType::kInt8, "int8 is made at load, and not copied in");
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

void Matrix::fill_quantized(int first_output, std::span<const float> rows) {
  const bool is_int8 = packed_.type == WeightType::kInt8;
  require(is_int8 || packed_.groups == 1, "only int8, and FP8 by row, are made at load");
  const StrictFloatMode mode;
  std::vector<uint8_t> numbers(inputs());
  for (int row = 0, count = count_rows(first_output, rows.size(), inputs()); row < count; ++row) {
    const float* values = &rows[size_t(row) * inputs()];
    require(kernels_.all_finite(values, inputs()), "it holds a NaN or an infinity");
    if (is_int8) {
      kernels_.pack_int8(packed_, first_output + row, values);
    } else {
      const float scale = kernels_.quantize_fp8(values, inputs(), numbers.data());
      fill(first_output + row, std::as_bytes(std::span(numbers)));
      fill_scales(first_output + row, {&scale, 1});
    }
  }
}

void Matrix::seal() {
  require(arena_ != nullptr, "the matrix is sealed");
  const bool codable = (packed_.type == WeightType::kBf16 || packed_.type == WeightType::kFp8) &&
                       inputs() % kCodedBlock == 0 && packed_.group >= kSegment;
  size_bytes_ = 0;
  if (!codable || !code()) packed_.data = keep({packed_.data, panels() * packed_.panel_bytes});
  const std::span scales(packed_.scales, panels() * kernels_.panel_width * packed_.groups);
  packed_.scales = reinterpret_cast<float*>(keep(std::as_bytes(scales)));
  memory_.erase(memory_.begin());
  arena_ = nullptr;
}

std::byte* Matrix::keep(std::span<const std::byte> bytes) {
  size_bytes_ += bytes.size();
  std::byte* block = memory_.emplace_back(arena_->take(bytes.size())).get();
  std::copy(bytes.begin(), bytes.end(), block);
  return block;
}

bool Matrix::code() {
  const size_t line_bytes = packed_.panel_bytes / inputs(), segments = ceil_div(inputs(), kSegment);
  const size_t block_bytes = kernels_.coded_block_bytes(packed_.type);
  const size_t panel_bytes = inputs() / kCodedBlock * block_bytes;
  const auto coded = arena_->take(panels() * panel_bytes);
  std::vector<std::pair<size_t, std::span<const std::byte>>> misfits;
  for (size_t index = 0; index < panels() * segments; ++index) {
    const size_t panel = index / segments, input = index % segments * kSegment;
    const int depth = static_cast<int>(std::min<size_t>(kSegment, inputs() - input));
    const std::byte* from = packed_.data + panel * packed_.panel_bytes + input * line_bytes;
    std::byte* to = coded.get() + panel * panel_bytes + input / kCodedBlock * block_bytes;
    if (!kernels_.code_segment(packed_.type, from, depth, to))
      misfits.push_back({index, {from, depth * line_bytes}});
  }
  // Trained weights have a misfit in some hundreds of segments. Many more would cost time.
  if (misfits.size() > panels() * segments / 8) {
    Pages::discard(coded.get(), panels() * panel_bytes);
    return false;
  }
  misfits_.resize(panels() * segments);
  for (const auto& [index, lines] : misfits) misfits_[index] = keep(lines);
  size_bytes_ += panels() * panel_bytes;
  packed_.data = memory_.emplace_back(coded).get();
  packed_.panel_bytes = panel_bytes;
  packed_.misfits = misfits_.data();
  return true;
}

const PackedMatrix& Matrix::packed_for(const KernelSet& kernels) const {
  require(&kernels == &kernels_, "the matrix was packed for another kernel set");
  return packed_;
}

}  // namespace samebit
