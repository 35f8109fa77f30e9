#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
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

void Pages::discard(std::byte* start, size_t bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

}  // namespace samebit
