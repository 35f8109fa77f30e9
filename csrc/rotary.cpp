#include "rotary.h"

#include "kernel_set.h"
#include "require.h"
#include "scalar_math.h"

namespace samebit {

Rotary::Rotary(std::vector<double> turns, double magnitude, std::vector<int> axes)
    : turns_(std::move(turns)), magnitude_(magnitude), axes_(std::move(axes)) {
  if (axes_.empty()) axes_.resize(turns_.size());
  require(axes_.size() == turns_.size(), "each pair of channels needs an axis");
  for (const int axis : axes_) require(axis >= 0 && axis < kAxes, "there is no such axis");
  require(!turns_.empty(), "RoPE needs a pair of channels");
  for (const double rate : turns_)
    require(rate >= 0.0 && rate <= 0x1p20, "a RoPE frequency is out of range");
}

void Rotary::write(const int* coordinates, float* out, size_t stride) const {
  for (size_t i = 0; i < turns_.size(); ++i) {
    const CosSin angle = cos_sin(coordinates[axes_[i]] * turns_[i]);
    out[i * stride] = static_cast<float>(angle.cos * magnitude_);
    out[(turns_.size() + i) * stride] = static_cast<float>(angle.sin * magnitude_);
  }
}

const float* Rotary::table(int end) {
  for (int first = static_cast<int>(table_.size() / head_dim()); first < end; first += kTileSlots) {
    table_.resize(table_.size() + kTileSlots * head_dim());
    for (int lane = 0; lane < kTileSlots; ++lane) {
      const int at = first + lane, coordinates[kAxes] = {at, at, at};
      write(coordinates, &table_[size_t(first) * head_dim() + lane], kTileSlots);
    }
  }
  return table_.data();
}

}  // namespace samebit
