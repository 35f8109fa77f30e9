#pragma once

#include <stdexcept>

namespace samebit {

// Python sees a failure as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace samebit
