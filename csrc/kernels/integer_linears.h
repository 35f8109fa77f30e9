// The products that an integer dot instruction speeds up.
#pragma once

#include "kernels/coarse_tiles.h"
#include "kernels/int16_tiles.h"
#include "kernels/int8_tiles.h"
#include "kernels/integer_tiles.h"
#include "kernels/linear.h"

namespace samebit::SAMEBIT_ISA {

constexpr IntegerLinears kIntegerLinears{
    .int8 = kLinear<Int8Tiles>,
    .integers = kLinear<IntegerTiles>,
    .coarse = kLinear<CoarseTiles>,
    .int16 = kLinear<Int16Tiles>,
};

}  // namespace samebit::SAMEBIT_ISA
