#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.h"

namespace samebit {

// The fields are documented at `IntegerFormat` in backends/integers.py.
struct IntegerFormat {
  int bits, group;
  WeightType factor_type;
  int zero = 0;
  std::vector<int> table = {};
  bool has_zero_points = false, has_offsets = false;
  int multiplier_bits = 0, multiplier_zero = 0;
};

// [outputs][inputs] weights, packed for one kernel set. Threads may fill different rows at once.
class Matrix {
 public:
  // An FP8 matrix has a scale for each `group` inputs of an output, or by default for each output.
  Matrix(const Device& device, WeightType type, int outputs, int inputs, std::optional<int> group);
  // An integer matrix. A format of 12 or 16 bits means int16.
  Matrix(const Device& device, const IntegerFormat& format, int outputs, int inputs);

  int outputs() const { return packed_.outputs; }
  int inputs() const { return packed_.inputs; }
  size_t size_bytes() const { return size_bytes_; }

  // These copy in whole row-major rows: of weights, of FP8 scales, or of integer codes and factors.
  void fill(int first_output, std::span<const std::byte> rows);
  void fill_scales(int first_output, std::span<const float> rows);
  void fill_integers(int first_output, std::span<const uint8_t> codes,
                     std::span<const std::byte> factors, std::span<const uint8_t> smalls);
  // Says which input each column multiplies, if the columns are stored in another order.
  void order_inputs(std::span<const int32_t> order);
  // Rounds finite rows to int4, int8 or int16, or to FP8 with one scale each.
  void fill_quantized(int first_output, std::span<const float> rows);

  // Does the same with `count` rows of a finalized matrix of any type, from `first_output` on.
  void fill_quantized_from(const Matrix& source, int first_output, int count);

  // Compresses the matrix if possible and moves it into the arena, without changing any value. Call
  // it once the matrix is filled, while nothing else uses it. It cannot be filled afterwards.
  void finalize();

  // A finalized matrix as bytes without addresses: `head` and then `parts`, each of which starts at
  // a multiple of kImageAlignment. The parts point into the matrix.
  struct Image {
    std::vector<uint32_t> head;
    std::vector<std::span<const std::byte>> parts;
  };
  static constexpr size_t kImageAlignment = 64;
  Image image() const;
  // Fills and finalizes the matrix from the image of one with the same format, shape and kernels.
  // Unless `copies` is set, it reads the weights where they lie. If it throws, nothing has changed.
  void adopt(std::shared_ptr<const std::byte> image, size_t size, bool copies);

  // Throws if `kernels` is not the set that the matrix was packed for.
  const PackedMatrix& packed_for(const KernelSet& kernels) const;

 private:
  size_t panels() const;
  bool has_integer_layout() const;
  bool is_compressible() const;
  size_t compressed_panel_bytes() const;
  size_t scale_bytes() const;
  // The size of a compressed matrix's segment, if that is stored uncompressed.
  size_t uncompressed_bytes(size_t index) const;
  // Returns how many rows of `row_size` make `size`, and checks that they lie within the matrix.
  int count_rows(int first_output, size_t size, size_t row_size) const;
  void move_to_arena();
  // Compresses the matrix into the arena, or returns false if too many segments are incompressible.
  // See kernels/compressed.h.
  bool compress();
  // Copies bytes into the arena.
  std::byte* copy_to_arena(std::span<const std::byte> bytes);

  const KernelSet& kernels_;
  std::shared_ptr<Arena> arena_;  // null once the matrix is finalized
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::vector<const std::byte*> uncompressed_;
  std::vector<int32_t> input_order_;
  size_t size_bytes_;
  PackedMatrix packed_;
};

}  // namespace samebit
