#pragma once

#include <climits>
#include <optional>
#include <span>
#include <vector>

#include "adapter.h"
#include "kernel_set.h"
#include "rotary.h"

namespace samebit {

// Prompt embeddings: float32 rows that replace the embeddings of consecutive tokens.
struct EmbeddingRows {
  int first;  // a position in a ChunkInput, and a row in a Batch
  std::span<const std::byte> data;
};

// The blocks that hold a sequence's positions, from block number `first` on.
struct BlockTable {
  int first;
  std::vector<int> blocks;
};

// What images add to a chunk.
struct ImageInput {
  std::vector<EmbeddingRows> features;  // the vision encoder's rows
  std::vector<int> coordinates;         // [rows][kAxes] for RoPE, or empty for the positions
  // Ranges of positions that see each other, in layers that allow it. Each ends within the chunk.
  std::vector<std::pair<int, int>> two_way;
};

// One sequence's part of a step. The memory that it points to must outlive the step.
struct ChunkInput {
  int start;
  std::vector<int> token_ids;
  std::optional<int> second_text;  // the position from which the token type is 1
  BlockTable blocks;
  std::optional<BlockTable> window;  // for the layers that have one, if not `blocks`
  std::optional<int> state;          // the slot of the recurrent state before `start`
  std::vector<StateWrite> state_writes;
  std::vector<EmbeddingRows> embeddings;
  const Adapter* adapter;  // or null
  ImageInput images;
};

// Consecutive rows that use one adapter.
struct AdaptedRows {
  int first;
  int count;
  const Adapter* adapter;
};

// A batch's block tables for one kind of attention layer, resolved to slots.
struct SlotTables {
  void add(const ChunkInput& input, const BlockTable& table, int block_size);

  std::vector<int> row_slots;  // [rows]
  std::vector<ChunkView> chunks;
  int highest_slot = 0;
  int widest_window = INT_MAX;  // that stays within every table

 private:
  std::vector<std::vector<SlotRun>> runs_;  // what `chunks` point into
};

// The rows of one forward pass, with block tables resolved to slots once for all layers.
struct Batch {
  // `width` is that of prompt embeddings. `inputs` must outlive the batch.
  Batch(const std::vector<ChunkInput>& inputs, int block_size, int width, int feature_width);
  Batch(const Batch&) = delete;

  int rows() const { return rows_; }

  const SlotTables& tables(bool has_window) const {
    return has_window && !windowed_.chunks.empty() ? windowed_ : full_;
  }

  // Drops all but the `kept` rows, and renumbers those from zero. Only row-wise ops can follow.
  void narrow();

  std::vector<int> kept;                               // ascending
  std::vector<int> token_ids, token_types, positions;  // [rows]
  std::vector<uint8_t> row_finite;                     // [rows]
  std::vector<StateView> states;                       // of the chunks that have any
  std::vector<int> coordinates;                        // [rows][kAxes]
  std::vector<int> two_way_ends;  // [rows]: the end of the positions that each may see
  std::vector<EmbeddingRows> embeddings, features;
  int part = 0, parts = 1;  // an encoder's attention does only this share of its work
  std::vector<AdaptedRows> adapted;
  int highest_state = 0;
  int longest = 0;  // the longest context

 private:
  void add_rows(const ChunkInput& input, const std::vector<EmbeddingRows>& given, int width,
                std::vector<EmbeddingRows>& placed) const;
  void add_geometry(const ChunkInput& input);
  void add_adapter(const ChunkInput& input);
  void add_states(const ChunkInput& input);

  int rows_ = 0;
  SlotTables full_, windowed_;
};

}  // namespace samebit
