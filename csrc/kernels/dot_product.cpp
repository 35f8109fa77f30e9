// Compiled for each instruction set that adds an integer dot product to another, and nothing else.
#include "kernels/int8_tiles.h"
#include "kernels/linear.h"

namespace samebit::SAMEBIT_ISA {

extern const Linear kLinearInt8 = multiply<Int8Tiles>;

}  // namespace samebit::SAMEBIT_ISA
