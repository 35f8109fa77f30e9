// Saves a finalized matrix as bytes, and opens it again without packing.
//
// The head has three counts, the input order, and the numbers of the uncompressed segments. The
// parts are the panels, the scales, and those segments.
#include <cstring>
#include <utility>

#include "matrix.h"
#include "require.h"
#include "rounding.h"

namespace samebit {
namespace {

enum Count { kSegments, kOrdered, kUncompressed, kCounts };  // kSegments is zero if not compressed

}  // namespace

Matrix::Image Matrix::image() const {
  require(!arena_, "the matrix is not finalized");
  Image image{std::vector<uint32_t>(kCounts),
              {{packed_.data, panels() * packed_.panel_bytes},
               {reinterpret_cast<const std::byte*>(packed_.scales), scale_bytes()}}};
  image.head[kSegments] = static_cast<uint32_t>(uncompressed_.size());
  image.head[kOrdered] = static_cast<uint32_t>(input_order_.size());
  image.head.insert(image.head.end(), input_order_.begin(), input_order_.end());
  for (uint32_t index = 0; index < uncompressed_.size(); ++index) {
    if (!uncompressed_[index]) continue;
    ++image.head[kUncompressed];
    image.head.push_back(index);
    image.parts.emplace_back(uncompressed_[index], uncompressed_bytes(index));
  }
  return image;
}

void Matrix::adopt(std::shared_ptr<const std::byte> image, size_t size, bool copies) {
  require(arena_ != nullptr, "the matrix is finalized");
  auto memory = copies ? arena_->take(size) : std::const_pointer_cast<std::byte>(image);
  if (copies) std::memcpy(memory.get(), image.get(), size);
  require(reinterpret_cast<uintptr_t>(memory.get()) % kImageAlignment == 0,
          "the image is not aligned");
  size_t used = 0, kept = 0;
  const auto take = [&](size_t bytes) {
    require(used + bytes <= size, "the image is too short for the matrix");
    return memory.get() + std::exchange(used, round_up(used + bytes, kImageAlignment));
  };
  const auto keep = [&](size_t bytes) { return kept += bytes, take(bytes); };

  const auto* head = reinterpret_cast<const uint32_t*>(take(kCounts * sizeof(uint32_t)));
  used = 0;
  take((size_t{kCounts} + head[kOrdered] + head[kUncompressed]) * sizeof(uint32_t));
  const std::span order(reinterpret_cast<const int32_t*>(head + kCounts), head[kOrdered]);
  const bool is_compressed = head[kSegments] != 0;
  require(!is_compressed ||
              (is_compressible() && head[kSegments] == panels() * ceil_div(inputs(), kSegment)),
          "the image is compressed in another way");

  const size_t panel_bytes = is_compressed ? compressed_panel_bytes() : packed_.panel_bytes;
  std::byte* data = keep(panels() * panel_bytes);
  std::byte* scales = keep(scale_bytes());
  std::vector<const std::byte*> uncompressed(head[kSegments]);
  for (const uint32_t index : std::span(head + kCounts + order.size(), head[kUncompressed])) {
    require(index < uncompressed.size(), "the image names a segment that the matrix lacks");
    uncompressed[index] = keep(uncompressed_bytes(index));
  }
  require(used == size, "the image is too long for the matrix");
  if (!order.empty()) order_inputs(order);

  uncompressed_ = std::move(uncompressed);
  packed_.data = data, packed_.panel_bytes = panel_bytes;
  packed_.scales = reinterpret_cast<float*>(scales);
  packed_.uncompressed = is_compressed ? uncompressed_.data() : nullptr;
  size_bytes_ = kept, memory_ = {memory}, arena_ = nullptr;
}

}  // namespace samebit
