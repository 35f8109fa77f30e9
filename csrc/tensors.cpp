#include "tensors.h"

#include <cstring>
#include <vector>

#include "require.h"

namespace samebit {
namespace {

constexpr int kWholeRow = 1 << 30;  // a group that no row outgrows

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

size_t element_bytes(WeightType type) {
  return type == WeightType::kF32 ? 4 : type == WeightType::kFp8 ? 1 : 2;
}

size_t element_bytes(CacheType type) { return type == CacheType::kFp8 ? 1 : 2; }

int value_width(int head_dim) { return static_cast<int>(round_up(head_dim, kSumLanes)); }

}  // namespace

Matrix::Matrix(const Device& device, WeightType type, int outputs, int inputs,
               std::optional<int> group)
    : kernels_(device.kernels) {
  require(outputs > 0 && inputs > 0 && inputs <= kWholeRow, "a matrix needs a positive shape");
  require(!group || type == WeightType::kFp8, "only FP8 weights have scales");
  const int length = group.value_or(kWholeRow);
  require(length > 0 && (length % kSegment == 0 || kSegment % length == 0),
          "a group must divide a segment, or be whole segments");
  const size_t padded = round_up(outputs, kernels_.panel_width);
  const int groups = type == WeightType::kFp8 ? (inputs - 1) / length + 1 : 0;
  const size_t weight_bytes = round_up(padded * inputs * element_bytes(type), 64);
  std::byte* data = pages_.reserve(weight_bytes + padded * groups * sizeof(float));
  packed_ = {data,   type,  outputs, inputs, reinterpret_cast<float*>(data + weight_bytes),
             length, groups};
}

int Matrix::count_rows(int first_output, size_t size, size_t row_size) const {
  require(row_size > 0 && size % row_size == 0, "a matrix is filled with whole rows");
  require(first_output >= 0 && first_output + size / row_size <= size_t(outputs()),
          "the rows lie outside the matrix");
  return static_cast<int>(size / row_size);
}

void Matrix::fill(int first_output, std::span<const std::byte> rows) {
  const int count = count_rows(first_output, rows.size(), inputs() * element_bytes(packed_.type));
  kernels_.pack(packed_, first_output, count, rows.data());
}

void Matrix::fill_scales(int first_output, std::span<const float> rows) {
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
  require(packed_.groups == 1, "only FP8 with one scale a row is made at load");
  const StrictFloatMode mode;
  std::vector<float> scales(count_rows(first_output, rows.size(), inputs()));
  std::vector<uint8_t> numbers(rows.size());
  for (size_t row = 0; row < scales.size(); ++row) {
    require(kernels_.all_finite(&rows[row * inputs()], inputs()), "it holds a NaN or an infinity");
    scales[row] = kernels_.quantize_fp8(&rows[row * inputs()], inputs(), &numbers[row * inputs()]);
  }
  fill(first_output, std::as_bytes(std::span(numbers)));
  fill_scales(first_output, scales);
}

const PackedMatrix& Matrix::packed_for(const KernelSet& kernels) const {
  require(&kernels == &kernels_, "the matrix was packed for another kernel set");
  return packed_;
}

Buffer::Buffer(int capacity, int width) : capacity(capacity), width(width) {
  require(capacity > 0 && width > 0, "a buffer needs a positive shape");
  pages_.reserve(size_t(capacity) * width * sizeof(float));
}

size_t KVLayer::bytes_per_slot(CacheType type, int heads, int head_dim) {
  return heads * (2 * sizeof(float) + (head_dim + value_width(head_dim)) * element_bytes(type));
}

KVLayer::KVLayer(CacheType type, int slots, int heads, int head_dim) : slots(slots) {
  require(slots > 0 && heads > 0 && head_dim > 0, "a cache needs a positive shape");
  require(head_dim <= kLargestHeadDim, "head_dim is too large");
  pages_.reserve(round_up(slots, kTileSlots) * bytes_per_slot(type, heads, head_dim));
  layout_ = {pages_.data(),
             type,
             heads,
             head_dim,
             value_width(head_dim),
             kTileSlots * bytes_per_slot(type, 1, head_dim)};
}

template <class Copy>
void KVLayer::each_piece(int first_slot, size_t saved_bytes, const Copy& copy) const {
  const size_t slot_bytes = bytes_per_slot(layout_.type, layout_.heads, layout_.head_dim);
  const size_t count = saved_bytes / slot_bytes, element = element_bytes(layout_.type);
  require(saved_bytes % slot_bytes == 0 && count > 0 && first_slot >= 0 &&
              first_slot % count == 0 && first_slot + count <= size_t(slots),
          "the slots are not a block of the cache");
  if (count % kTileSlots == 0) return copy(layout_.data + first_slot * slot_bytes, 0, saved_bytes);
  size_t offset = 0;
  const auto next = [&](std::byte* address, size_t bytes) {
    copy(address, offset, bytes);
    offset += bytes;
  };
  for (size_t slot = first_slot; slot < first_slot + count; ++slot) {
    for (int head = 0; head < layout_.heads; ++head) {
      const size_t lane = slot % kTileSlots, value_bytes = layout_.value_width * element;
      std::byte* at =
          layout_.data + (slot / kTileSlots * layout_.heads + head) * layout_.record_bytes;
      for (int i = 0; i < 2; ++i, at += kTileSlots * sizeof(float))
        next(at + lane * sizeof(float), sizeof(float));
      for (int i = 0; i < layout_.head_dim; ++i, at += kTileSlots * element)
        next(at + lane * element, element);
      next(at + lane * value_bytes, value_bytes);
    }
  }
}

void KVLayer::save(int first_slot, std::span<std::byte> out) const {
  each_piece(first_slot, out.size(), [&](std::byte* address, size_t offset, size_t bytes) {
    std::memcpy(&out[offset], address, bytes);
  });
}

void KVLayer::restore(int first_slot, std::span<const std::byte> saved) {
  each_piece(first_slot, saved.size(), [&](std::byte* address, size_t offset, size_t bytes) {
    std::memcpy(address, &saved[offset], bytes);
  });
}

}  // namespace samebit
