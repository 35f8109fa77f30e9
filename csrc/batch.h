#pragma once

#include <span>
#include <vector>

#include "adapter.h"
#include "kernel_set.h"

namespace samebit {

// float32 rows that stand in for the embeddings of consecutive tokens.
struct SuppliedRows {
  int first;  // a position in a ChunkInput, and a row in a Batch
  std::span<const std::byte> data;
};

// One sequence's part of a step. What it points to outlives the step.
struct ChunkInput {
  int start;
  std::vector<int> token_ids;
  std::vector<int> blocks;
  std::vector<SuppliedRows> embeddings;
  const Adapter* adapter;  // or null
};

// Consecutive rows that use one adapter.
struct AdaptedRows {
  int first;
  int count;
  const Adapter* adapter;
};

// The rows of one forward pass, with block tables resolved to slots once for all layers.
struct Batch {
  // `width` is that of supplied embeddings.
  Batch(const std::vector<ChunkInput>& inputs, int block_size, int width);
  Batch(const Batch&) = delete;

  int rows() const { return rows_; }

  // Drops all but the `kept` rows, which then count from zero. Only row-wise ops can follow.
  void narrow();

  std::vector<int> kept;                             // ascending
  std::vector<int> token_ids, positions, row_slots;  // [rows]
  std::vector<uint8_t> row_finite;                   // [rows]
  std::vector<ChunkView> chunks;
  std::vector<SuppliedRows> embeddings;
  std::vector<AdaptedRows> adapted;
  int highest_slot = 0;
  int longest = 0;  // of the contexts

 private:
  void note_embeddings(const ChunkInput& input, int width);
  void note_adapter(const ChunkInput& input);

  int rows_ = 0;
  std::vector<std::vector<int>> slots_;  // what `chunks` point into
  std::vector<std::vector<SlotRun>> runs_;
};

}  // namespace samebit
