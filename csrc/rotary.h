#pragma once

#include <cstddef>
#include <vector>

namespace samebit {

constexpr int kAxes = 3;  // of a position in an image: its time, row and column

// RoPE's cosines and sines, times `magnitude`. `turns` is each pair's turns per position.
class Rotary {
 public:
  // `axes` says which coordinate each pair turns with. If it is empty, all take the first.
  Rotary(std::vector<double> turns, double magnitude, std::vector<int> axes);

  int head_dim() const { return 2 * static_cast<int>(turns_.size()); }

  // Writes one position's cosines and then its sines, `stride` apart.
  void write(const int* coordinates, float* out, size_t stride) const;

  // Returns the same for all positions below `end`, as [tile][head_dim][16 positions]. The table
  // grows on demand, so the caller must hold the DeviceLock.
  const float* table(int end);

 private:
  std::vector<double> turns_;
  double magnitude_;
  std::vector<int> axes_;
  std::vector<float> table_;
};

}  // namespace samebit
