#pragma once

#include <tuple>
#include <vector>

#include "kernel_set.h"

namespace samebit {

// One sequence's part of a step: its first position, its token ids and its block table.
using ChunkInput = std::tuple<int, std::vector<int>, std::vector<int>>;

// The rows of one forward pass, with block tables resolved to slots once for all layers.
struct Batch {
  Batch(const std::vector<ChunkInput>& inputs, int block_size);
  Batch(const Batch&) = delete;

  int rows() const { return static_cast<int>(token_ids.size()); }

  std::vector<int> token_ids, positions, row_slots;  // [rows]
  std::vector<uint8_t> row_finite;                   // [rows]
  std::vector<ChunkView> chunks;
  int highest_slot = 0;

 private:
  std::vector<std::vector<int>> slots_;  // what `chunks` point into
  std::vector<std::vector<SlotRun>> runs_;
};

}  // namespace samebit
