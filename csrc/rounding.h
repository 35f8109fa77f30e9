// For code outside kernels/, which has its own copies in each instruction set's namespace.
#pragma once

#include <cstddef>

namespace samebit {

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace samebit
