#include "tensors.h"

#include "require.h"

namespace samebit {
namespace {

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

size_t element_bytes(WeightType type) { return type == WeightType::kF32 ? 4 : 2; }

int value_width(int head_dim) { return static_cast<int>(round_up(head_dim, kSumLanes)); }

}  // namespace

Matrix::Matrix(const Device& device, WeightType type, int outputs, int inputs)
    : kernels_(device.kernels) {
  require(outputs > 0 && inputs > 0, "a matrix needs a positive shape");
  pages_.reserve(round_up(outputs, kernels_.panel_width) * inputs * element_bytes(type));
  packed_ = {pages_.data(), type, outputs, inputs};
}

void Matrix::fill(int first_output, std::span<const std::byte> rows) {
  const size_t row_bytes = packed_.inputs * element_bytes(packed_.type);
  const size_t count = rows.size() / row_bytes;
  require(rows.size() % row_bytes == 0, "a matrix is filled with whole rows");
  require(first_output >= 0 && first_output + count <= size_t(packed_.outputs),
          "the rows lie outside the matrix");
  kernels_.pack(packed_, first_output, static_cast<int>(count), rows.data());
}

const PackedMatrix& Matrix::packed_for(const KernelSet& kernels) const {
  require(&kernels == &kernels_, "the matrix was packed for another kernel set");
  return packed_;
}

Buffer::Buffer(int capacity, int width) : capacity(capacity), width(width) {
  require(capacity > 0 && width > 0, "a buffer needs a positive shape");
  pages_.reserve(size_t(capacity) * width * sizeof(float));
}

size_t KVLayer::bytes_per_slot(int heads, int head_dim) {
  return heads * (2 * sizeof(float) + (head_dim + value_width(head_dim)) * sizeof(uint16_t));
}

KVLayer::KVLayer(int slots, int heads, int head_dim) : slots(slots) {
  require(slots > 0 && heads > 0 && head_dim > 0, "a cache needs a positive shape");
  pages_.reserve(round_up(slots, kTileSlots) * bytes_per_slot(heads, head_dim));
  layout_ = {pages_.data(), heads, head_dim, value_width(head_dim),
             kTileSlots * bytes_per_slot(1, head_dim)};
}

}  // namespace samebit
