// The ops of encoders, each of whose chunks is a whole text.
#include <algorithm>
#include <cmath>

#include "program.h"
#include "require.h"

namespace samebit {
namespace {

// Returns the row of the table that each row of the batch reads.
std::vector<int> table_rows(const Batch& batch, LookUp by, std::optional<int> padding_id) {
  if (by == LookUp::kToken) return batch.token_ids;
  if (by == LookUp::kTokenType) return batch.token_types;
  std::vector<int> rows = batch.positions;
  for (int row = 0, last = 0; padding_id && row < batch.rows(); ++row) {
    if (batch.positions[row] == 0) last = *padding_id;
    rows[row] = batch.token_ids[row] == *padding_id ? *padding_id : ++last;
  }
  return rows;
}

}  // namespace

void Program::look_up(Table table, LookUp by, std::optional<int> padding_id, BufferPtr out) {
  require(table.rows > padding_id.value_or(0) && padding_id.value_or(0) >= 0,
          "a table has too few rows");
  expect(out, table.width);
  if (by == LookUp::kToken) vocabulary_ = std::min(vocabulary_, table.rows);
  if (by == LookUp::kPosition) {
    longest_ = std::min(longest_, table.rows - (padding_id ? *padding_id + 1 : 0));
    needs_whole_texts_ = true;
  }
  push([=](const DeviceLock&, Batch& batch) {
    for (int row = 0; const int own : table_rows(batch, by, padding_id)) {
      const size_t at = std::min(own, table.rows - 1);  // some models have one token type
      std::copy_n(table.data.get() + at * table.width, table.width, out->row(row++));
    }
  });
}

void Program::encoder_attention(BufferPtr queries, BufferPtr keys, BufferPtr values, int head_dim,
                                Bias distance_bias, BufferPtr out) {
  require(head_dim > 0 && queries->width % head_dim == 0, "attention needs whole heads");
  for (const BufferPtr& buffer : {queries, keys, values, out}) expect(buffer, queries->width);
  const size_t heads = queries->width / head_dim;
  require(!distance_bias || distance_bias->size() % (2 * heads) == heads,
          "each head needs an odd number of biases");
  needs_whole_texts_ = true;
  push([=](const DeviceLock& lock, Batch& batch) {
    const std::vector<ChunkView>& chunks = batch.tables(false).chunks;
    const EncoderAttentionArgs args{
        .queries = queries->rows(batch.rows()),
        .keys = keys->data(),
        .values = values->data(),
        .out = out->data(),
        .head_dim = head_dim,
        .scale = 1.0f / std::sqrt(static_cast<float>(head_dim)),
        .distance_bias = distance_bias ? distance_bias->data() : nullptr,
        .reach = distance_bias ? static_cast<int>(distance_bias->size() / heads / 2) : 0,
        .chunks = chunks.data(),
        .chunk_count = static_cast<int>(chunks.size()),
        .part = batch.part,
        .parts = batch.parts,
    };
    lock.kernels.encoder_attention(lock.pool, args);
  });
}

void Program::pool(const std::string& kind, BufferPtr x, BufferPtr out) {
  require(kind == "mean" || kind == "max", "no pooling has that name");
  for (const BufferPtr& buffer : {x, out}) expect(buffer, out->width);
  needs_whole_texts_ = true;
  push([=, is_mean = kind == "mean"](const DeviceLock& lock, Batch& batch) {
    const std::vector<ChunkView>& chunks = batch.tables(false).chunks;
    const int width = x->width, count = static_cast<int>(chunks.size());
    lock.pool.run(count, width * sizeof(double), [&](int index, std::byte* scratch) {
      const int first = chunks[index].first_row, rows = chunks[index].rows;
      double* const totals = reinterpret_cast<double*>(scratch);
      std::copy_n(x->row(first), width, totals);
      for (int row = first + 1; row < first + rows; ++row) {
        const float* own = x->row(row);
        if (is_mean) {
          for (int i = 0; i < width; ++i) totals[i] += own[i];
        } else {
          for (int i = 0; i < width; ++i)
            totals[i] = own[i] > totals[i] || std::isnan(own[i]) ? own[i] : totals[i];
        }
      }
      for (int i = 0; i < width; ++i)
        out->row(first)[i] = static_cast<float>(is_mean ? totals[i] / rows : totals[i] + 0.0);
    });
  });
}

}  // namespace samebit
