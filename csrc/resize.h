#pragma once

#include <cstdint>

namespace samebit {

enum class Filter { kLanczos, kBilinear, kBicubic };

// [height][width][3] bytes.
template <class Byte>
struct Pixels {
  Byte* data;
  int height, width;
};

// Resizes a picture in integer arithmetic, as arithmetic/resize.py specifies.
void resize(Pixels<const uint8_t> from, Pixels<uint8_t> to, Filter filter);

}  // namespace samebit
