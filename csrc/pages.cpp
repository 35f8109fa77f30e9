#include "pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace samebit {

Pages::Pages(size_t bytes) { reserve(bytes); }

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

std::byte* Pages::reserve(size_t bytes) {
  if (bytes <= size_) return data_;
  // Doubling is free, because only what is written becomes resident.
  bytes = std::max(bytes, 2 * size_);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(mapped, bytes, MADV_HUGEPAGE);
#endif
  if (data_) munmap(data_, size_);
  data_ = static_cast<std::byte*>(mapped);
  size_ = bytes;
  return data_;
}

}  // namespace samebit
