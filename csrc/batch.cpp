#include "batch.h"

#include <algorithm>
#include <climits>

#include "require.h"

namespace samebit {

void SlotTables::add(const ChunkInput& input, const BlockTable& table, int block_size) {
  const int count = static_cast<int>(input.token_ids.size()), end = input.start + count;
  require(table.first >= 0 && table.first <= input.start / block_size &&
              size_t(end) <= (table.first + table.blocks.size()) * block_size,
          "a block table is too short for its chunk");
  int position = table.first * block_size;
  if (position > 0) widest_window = std::min(widest_window, input.start + 1 - position);
  const int first_row = static_cast<int>(row_slots.size());
  std::vector<SlotRun>& runs = runs_.emplace_back();
  for (const int block : table.blocks) {
    require(block >= 0 && block < INT_MAX / block_size, "a block id is out of range");
    for (int slot = block * block_size, left = std::min(block_size, end - position); left > 0;) {
      const int length = std::min(left, kTileSlots - slot % kTileSlots);
      if (slot % kTileSlots && !runs.empty() && runs.back().slot + runs.back().count == slot) {
        runs.back().count += length;
      } else {
        runs.push_back({position, slot, length});
      }
      for (int i = std::max(0, input.start - position); i < length; ++i)
        row_slots.push_back(slot + i);
      position += length, slot += length, left -= length;
      highest_slot = std::max(highest_slot, slot - 1);
    }
  }
  chunks.push_back({first_row, count, input.start, runs.data(), static_cast<int>(runs.size())});
}

Batch::Batch(const std::vector<ChunkInput>& inputs, int block_size, int width, int feature_width) {
  require(!inputs.empty(), "a batch needs a chunk");
  require(block_size > 0, "block_size must be positive");
  for (const ChunkInput& input : inputs) {
    const int start = input.start, count = static_cast<int>(input.token_ids.size());
    require(start >= 0 && count > 0 && start <= INT_MAX - count,
            "a chunk needs a position and a token");
    require(!input.window == !inputs.front().window, "only some chunks have a window's table");
    full_.add(input, input.blocks, block_size);
    if (input.window) windowed_.add(input, *input.window, block_size);
    add_states(input);
    add_rows(input, input.embeddings, width, embeddings);
    add_rows(input, input.images.features, feature_width, features);
    add_geometry(input);
    add_adapter(input);
    rows_ += count;
    longest = std::max(longest, start + count);
    token_ids.insert(token_ids.end(), input.token_ids.begin(), input.token_ids.end());
    for (int position = start; position < start + count; ++position) {
      positions.push_back(position);
      token_types.push_back(position >= input.second_text.value_or(INT_MAX));
    }
  }
  row_finite.assign(token_ids.size(), true);
}

void Batch::add_states(const ChunkInput& input) {
  const std::vector<StateWrite>& writes = input.state_writes;
  if (writes.empty()) return;
  const int read = input.state.value_or(-1);
  require(input.start > 0 ? read >= 0 : !input.state, "only a first chunk has no state to read");
  require(size_t(writes.back().rows) == input.token_ids.size(), "a chunk's last state is not kept");
  for (int done = 0; const auto [rows, slot] : writes) {
    require(rows > done && slot >= 0 && slot != read, "a state is written out of place");
    done = rows;
    highest_state = std::max({highest_state, read, slot});
  }
  states.push_back({rows(), read, writes.data(), static_cast<int>(writes.size())});
}

void Batch::narrow() {
  const auto kept_before = [&](int row) {
    return static_cast<int>(std::lower_bound(kept.begin(), kept.end(), row) - kept.begin());
  };
  for (AdaptedRows& rows : adapted) {
    const int first = kept_before(rows.first);
    rows = {first, kept_before(rows.first + rows.count) - first, rows.adapter};
  }
  std::erase_if(adapted, [](const AdaptedRows& rows) { return rows.count == 0; });
  rows_ = static_cast<int>(kept.size());
}

void Batch::add_geometry(const ChunkInput& input) {
  const std::vector<int>& given = input.images.coordinates;
  const int count = static_cast<int>(input.token_ids.size()), end = input.start + count;
  require(given.empty() || given.size() == size_t(count) * kAxes, "a row lacks its coordinates");
  require(std::ranges::all_of(given, [](int at) { return at >= 0; }), "a coordinate is negative");
  coordinates.insert(coordinates.end(), given.begin(), given.end());
  for (int position = input.start; position < end; ++position) {
    if (given.empty()) coordinates.insert(coordinates.end(), kAxes, position);
    two_way_ends.push_back(position + 1);
  }
  for (int done = 0; const auto& [first, last] : input.images.two_way) {
    require(done <= first && first < last && last <= end, "an image is cut, or out of order");
    for (int position = std::max(first, input.start); position < last; ++position)
      two_way_ends[rows() + position - input.start] = last;
    done = last;
  }
}

void Batch::add_rows(const ChunkInput& input, const std::vector<EmbeddingRows>& given, int width,
                     std::vector<EmbeddingRows>& placed) const {
  const size_t row_bytes = width * sizeof(float);
  for (const auto& [position, data] : given) {
    require(row_bytes > 0 && data.size() % row_bytes == 0,
            "prompt embeddings have the wrong width");
    require(position >= input.start &&
                position - input.start + data.size() / row_bytes <= input.token_ids.size(),
            "prompt embeddings lie outside their chunk");
    placed.push_back({rows() + position - input.start, data});
  }
}

void Batch::add_adapter(const ChunkInput& input) {
  if (!input.adapter) return;
  const bool continues = !adapted.empty() && adapted.back().adapter == input.adapter &&
                         adapted.back().first + adapted.back().count == rows();
  if (!continues) adapted.push_back({rows(), 0, input.adapter});
  adapted.back().count += static_cast<int>(input.token_ids.size());
}

}  // namespace samebit
