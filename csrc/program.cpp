#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "require.h"

namespace samebit {
namespace {

template <class Kernel>
Kernel* find_kernel(const Named<Kernel>* list, const std::string& name) {
  while (list->name && list->name != name) ++list;
  require(list->name != nullptr, "no kernel has that name");
  return list->kernel;
}

}  // namespace

Program::Program(std::shared_ptr<Device> device, int capacity)
    : device_(std::move(device)), capacity_(capacity) {}

void Program::push(Op op) {
  if (!last_ops_.ops.empty()) {
    ops_.push_back([before = std::exchange(last_ops_, {})](const DeviceLock& lock, Batch& batch) {
      lock.kernels.finish(lock.pool, {nullptr, batch.rows(), before.width, row_work(before)});
    });
  }
  ops_.push_back(std::move(op));
}

void Program::push_row_op(int width, std::function<void(int row)> op) {
  last_ops_.ops.push_back(std::move(op));
  last_ops_.width = std::max(last_ops_.width, width);
}

void Program::expect(const BufferPtr& buffer, int width) const {
  require(buffer->capacity >= capacity_, "a buffer has fewer rows than the program");
  require(buffer->width == width, "a buffer has the wrong width for its op");
}

void Program::embed(MatrixPtr table, double factor, BufferPtr out) {
  const PackedMatrix& packed = table->packed_for(device_->kernels);
  require(packed.type != WeightType::kFp8, "an embedding table cannot be FP8");
  expect(out, packed.inputs);
  input_width_ = input_width_ ? std::min(input_width_, packed.inputs) : packed.inputs;
  vocabulary_ = std::min(vocabulary_, packed.outputs);
  push([=](const DeviceLock& lock, Batch& batch) {
    lock.kernels.embed(lock.pool, table->packed_for(lock.kernels), batch.token_ids.data(),
                       out->rows(batch.rows()));
    for (int row = 0; factor != 1 && row < batch.rows(); ++row)
      lock.kernels.scale(out->row(row), out->width, static_cast<float>(factor), out->row(row));
    for (const auto& [row, data] : batch.embeddings)
      std::memcpy(out->data() + size_t(row) * out->width, data.data(), data.size());
  });
}

void Program::linear(BufferPtr x, std::vector<MatrixPtr> weights, std::vector<Bias> biases,
                     std::vector<BufferPtr> outs) {
  require(!weights.empty() && weights.size() == biases.size() && weights.size() == outs.size(),
          "each matrix needs a bias entry and an output");
  const auto kept_biases = std::make_shared<const std::vector<Bias>>(std::move(biases));
  std::vector<Projection> projections;
  for (size_t i = 0; i < weights.size(); ++i) {
    require(weights[i] && outs[i], "a matrix or an output is missing");
    const PackedMatrix& packed = weights[i]->packed_for(device_->kernels);
    const Bias& bias = (*kept_biases)[i];
    expect(x, packed.inputs);
    expect(outs[i], packed.outputs);
    require(!bias || bias->size() == size_t(packed.outputs), "a bias has the wrong length");
    projections.push_back({&packed, bias ? bias->data() : nullptr, outs[i]->data()});
  }
  ops_.push_back([x, projections, weights, before = std::exchange(last_ops_, {}),
                  owners = std::pair(kept_biases, outs)](const DeviceLock& lock, Batch& batch) {
    lock.linear({x->data(), batch.rows(), x->width, row_work(before)}, projections.data(),
                static_cast<int>(projections.size()));
    for (const auto& [first, count, adapter] : batch.adapted) {
      const Rows rows{x->data() + size_t(first) * x->width, count, x->width};
      for (size_t i = 0; i < weights.size(); ++i) {
        adapter->apply(lock, *weights[i], rows,
                       projections[i].out + size_t(first) * weights[i]->outputs());
      }
    }
  });
}

void Program::norm(const std::string& kind, BufferPtr x, std::vector<float> weight, double epsilon,
                   Bias bias, BufferPtr out) {
  const int width = static_cast<int>(weight.size());
  require(width > 0 && x->width % width == 0, "a norm's weight must divide its input");
  expect(x, out->width);
  expect(out, x->width);
  require(!bias || bias->size() == weight.size(), "a bias has the wrong length");
  const auto add = find_kernel(device_->kernels.elementwise, "add");
  push_row_op(x->width, [=, kernel = find_kernel(device_->kernels.norms, kind)](int row) {
    for (int i = 0; i < x->width; i += width) {
      float* const run = out->row(row) + i;
      kernel(x->row(row) + i, width, weight.data(), static_cast<float>(epsilon), run);
      if (bias) add(run, bias->data(), width, run);
    }
  });
}

void Program::activate(const std::string& kind, BufferPtr x, BufferPtr out) {
  for (const BufferPtr& buffer : {x, out}) expect(buffer, out->width);
  push_row_op(out->width, [=, kernel = find_kernel(device_->kernels.activations, kind)](int row) {
    kernel(x->row(row), x->width, out->row(row));
  });
}

void Program::elementwise(const std::string& kind, BufferPtr a, BufferPtr b, BufferPtr out) {
  for (const BufferPtr& buffer : {b, out}) expect(buffer, out->width);
  expect(a, a->width == 1 ? 1 : out->width);
  push_row_op(out->width, [=, kernel = find_kernel(device_->kernels.elementwise, kind)](int row) {
    const bool repeats = a->width < out->width;
    if (repeats) std::fill_n(out->row(row), out->width, *a->row(row));
    kernel((repeats ? out : a)->row(row), b->row(row), out->width, out->row(row));
  });
}

void Program::scale(BufferPtr x, double factor, BufferPtr out) {
  for (const BufferPtr& buffer : {x, out}) expect(buffer, out->width);
  push_row_op(out->width, [=, scale = device_->kernels.scale](int row) {
    scale(x->row(row), x->width, static_cast<float>(factor), out->row(row));
  });
}

void Program::clamp(BufferPtr x, float low, float high, BufferPtr out) {
  for (const BufferPtr& buffer : {x, out}) expect(buffer, out->width);
  push_row_op(out->width, [=](int row) {
    std::transform(x->row(row), x->row(row + 1), out->row(row),
                   [=](float value) { return std::min(std::max(value, low), high); });
  });
}

void Program::image_features(BufferPtr x, int part, int parts, BufferPtr out) {
  for (const BufferPtr& buffer : {x, out}) expect(buffer, out->width);
  const size_t width = out->width;
  require(0 <= part && part < parts && (!feature_width_ || feature_width_ == parts * out->width),
          "the image's parts do not fit");
  feature_width_ = parts * out->width;
  push(
      [=, add = find_kernel(device_->kernels.elementwise, "add")](const DeviceLock&, Batch& batch) {
        if (x != out) std::copy_n(x->data(), batch.rows() * width, out->data());
        for (auto [row, data] : batch.features) {
          for (; !data.empty(); ++row, data = data.subspan(parts * width * sizeof(float))) {
            const float* own = reinterpret_cast<const float*>(data.data()) + part * width;
            if (part == 0) std::copy_n(own, width, out->row(row));
            if (part > 0) add(out->row(row), own, out->width, out->row(row));
          }
        }
      });
}

void Program::pause(BufferPtr x) {
  expect(x, x->width);
  push([](const DeviceLock&, Batch&) {});
  stage_starts_.push_back(ops_.size());
}

void Program::columns(BufferPtr x, int start, int count, int period, BufferPtr out) {
  require(start >= 0 && count > 0 && period >= count && start <= period - count &&
              x->width % period == 0,
          "the columns lie outside their input");
  expect(x, x->width);
  expect(out, x->width / period * count);
  push_row_op(out->width, [=](int row) {
    for (int run = 0; run < x->width / period; ++run)
      std::copy_n(x->row(row) + run * period + start, count, out->row(row) + run * count);
  });
}

void Program::rotations(std::shared_ptr<Rotary> rotary, BufferPtr out) {
  expect(out, rotary->head_dim());
  push([=](const DeviceLock& lock, Batch& batch) {
    lock.pool.run(batch.rows(), 0, [&](int row, std::byte*) {
      rotary->write(&batch.coordinates[size_t(row) * kAxes], out->data() + size_t(row) * out->width,
                    1);
    });
  });
}

void Program::rope(BufferPtr x, BufferPtr rotations, int head_dim, int first, BufferPtr out) {
  const int rotated = rotations->width;
  require(rotated % 2 == 0 && first >= 0 && first + rotated <= head_dim && x->width % head_dim == 0,
          "rotations must fit whole heads");
  expect(rotations, rotated);
  expect(x, out->width);
  expect(out, x->width);
  push_row_op(x->width, [=, rope = device_->kernels.rope](int row) {
    for (int head = 0; head < x->width; head += head_dim) {
      const float* given = x->row(row) + head;
      float* const own = out->row(row) + head;
      std::copy_n(given, first, own);
      rope(given + first, rotated, rotations->row(row), own + first);
      std::copy(given + first + rotated, given + head_dim, own + first + rotated);
    }
  });
}

void Program::attention(BufferPtr queries, BufferPtr keys, BufferPtr values,
                        std::shared_ptr<KVLayer> cache, std::optional<int> window,
                        std::optional<double> scale, RotatedBias key_bias, Bias sinks,
                        bool is_two_way, BufferPtr out) {
  const int head_dim = cache->layout().head_dim, kv_width = cache->layout().heads * head_dim;
  require(queries->width % kv_width == 0, "query heads must be a multiple of KV heads");
  require(window.value_or(1) > 0, "a window must be positive");
  require(!keys == !values, "keys need values");
  for (const BufferPtr& buffer : {keys, values}) {
    if (buffer) expect(buffer, kv_width);
  }
  for (const BufferPtr& buffer : {queries, out}) expect(buffer, queries->width);
  require(!key_bias || (key_bias->first.size() == size_t(kv_width) && key_bias->second &&
                        key_bias->second->head_dim() == head_dim),
          "a key bias does not fit the keys");
  require(!sinks || sinks->size() == size_t(queries->width / head_dim), "a head lacks its sink");
  int& slots = slots_[window.has_value()];
  slots = std::min(slots, cache->slots);
  widest_window_ = std::max(widest_window_, window.value_or(0));
  push([=](const DeviceLock& lock, Batch& batch) {
    KeyBias bias{};
    if (key_bias) bias = {key_bias->first.data(), key_bias->second->table(batch.longest)};
    const SlotTables& tables = batch.tables(window.has_value());
    const Rows none{nullptr, 0, kv_width};
    const AttentionArgs args{
        .queries = queries->rows(batch.rows()),
        .keys = keys ? keys->rows(batch.rows()) : none,
        .values = values ? values->rows(batch.rows()) : none,
        .out = out->data(),
        .cache = cache->layout(),
        .key_bias = bias,
        .window = window.value_or(INT_MAX),
        .scale =
            scale ? static_cast<float>(*scale) : 1.0f / std::sqrt(static_cast<float>(head_dim)),
        .sinks = sinks ? sinks->data() : nullptr,
        .chunks = tables.chunks.data(),
        .chunk_count = static_cast<int>(tables.chunks.size()),
        .row_positions = batch.positions.data(),
        .row_ends = is_two_way ? batch.two_way_ends.data() : nullptr,
        .row_slots = tables.row_slots.data(),
        .row_finite = batch.row_finite.data(),
    };
    lock.kernels.attention(lock.pool, args);
  });
}

void Program::gated_delta(BufferPtr mixed, BufferPtr steps, BufferPtr strengths,
                          std::shared_ptr<StateLayer> state, int first_head,
                          std::vector<float> filters, std::vector<float> rates,
                          std::vector<float> step_biases, BufferPtr out) {
  const StateLayout& layout = state->layout();
  const int heads = steps->width;
  require(heads <= mixed->width / layout.value_dim, "the input lacks some values");
  const int key_heads = (mixed->width - heads * layout.value_dim) / (2 * layout.key_dim);
  require(key_heads > 0 && heads % key_heads == 0, "value heads must be a multiple of key heads");
  require(first_head >= 0 && first_head <= heads - layout.heads, "the state has too many heads");
  require(filters.size() == size_t(layout.taps) * mixed->width && rates.size() == size_t(heads) &&
              step_biases.size() == size_t(heads),
          "the weights do not fit the heads");
  expect(mixed, 2 * key_heads * layout.key_dim + heads * layout.value_dim);
  for (const BufferPtr& buffer : {steps, strengths}) expect(buffer, heads);
  expect(out, layout.heads * layout.value_dim);
  state_slots_ = std::min(state_slots_.value_or(INT_MAX), state->slots);
  push([=](const DeviceLock& lock, Batch& batch) {
    const DeltaArgs args{
        .mixed = mixed->rows(batch.rows()),
        .steps = steps->rows(batch.rows()),
        .strengths = strengths->rows(batch.rows()),
        .out = out->data(),
        .state = state->layout(),
        .key_heads = key_heads,
        .first_head = first_head,
        .filters = filters.data(),
        .rates = rates.data(),
        .step_biases = step_biases.data(),
        .chunks = batch.states.data(),
        .chunk_count = static_cast<int>(batch.states.size()),
        .row_finite = batch.row_finite.data(),
    };
    lock.kernels.gated_delta(lock.pool, args);
  });
}

void Program::collective(BufferPtr x, Collective function, BufferPtr out) {
  for (const BufferPtr& buffer : {x, out}) expect(buffer, buffer->width);
  push([=](const DeviceLock&, Batch& batch) {
    function(x->rows(batch.rows()), out->rows(batch.rows()));
  });
}

void Program::narrow(std::vector<BufferPtr> live) {
  for (const BufferPtr& buffer : live)
    require(buffer && buffer->capacity >= capacity_, "a buffer is missing or too small");
  push([=](const DeviceLock&, Batch& batch) {
    for (const BufferPtr& buffer : live) {
      const size_t width = buffer->width;
      for (size_t i = 0; i < batch.kept.size(); ++i) {
        if (const size_t row = batch.kept[i]; row != i)
          std::copy_n(buffer->data() + row * width, width, buffer->data() + i * width);
      }
    }
    batch.narrow();
  });
}

std::vector<int> Program::run(const std::vector<ChunkInput>& chunks, int block_size,
                              std::vector<int> kept_rows, Piece piece) {
  Batch batch(chunks, block_size, input_width_, feature_width_);
  const size_t stage = piece.stage;
  require(stage < stage_starts_.size() && 0 <= piece.part && piece.part < piece.parts,
          "the program has no such piece");
  batch.part = piece.part, batch.parts = piece.parts;
  require(batch.rows() <= capacity_, "the batch has more rows than the program");
  for (const bool has_window : {false, true}) {
    require(batch.tables(has_window).highest_slot < slots_[has_window],
            "a block lies outside the cache");
  }
  require(batch.tables(true).widest_window >= widest_window_, "a block table misses its window");
  require(!state_slots_ ||
              (batch.states.size() == chunks.size() && batch.highest_state < *state_slots_),
          "a chunk lacks its recurrent state");
  require(batch.longest <= longest_, "a position lies outside its table");
  for (const ChunkInput& chunk : chunks)
    require(!needs_whole_texts_ || chunk.start == 0, "an encoder's chunk must be a whole text");
  for (const int id : batch.token_ids)
    require(id >= 0 && id < vocabulary_, "a token id is outside the vocabulary");
  for (int previous = -1; const int row : kept_rows) {
    require(row > previous && row < batch.rows(), "the kept rows must ascend within the batch");
    previous = row;
  }
  batch.kept = std::move(kept_rows);

  const DeviceLock lock(*device_);
  const bool is_last = stage + 1 == stage_starts_.size();
  const size_t end = is_last ? ops_.size() : stage_starts_[stage + 1];
  for (size_t i = stage_starts_[stage]; i < end && batch.rows() > 0; ++i) ops_[i](lock, batch);
  if (is_last && !last_ops_.ops.empty())
    lock.kernels.finish(lock.pool, {nullptr, batch.rows(), last_ops_.width, row_work(last_ops_)});

  std::vector<int> non_finite;
  for (int row = 0; row < static_cast<int>(batch.row_finite.size()); ++row) {
    if (!batch.row_finite[row]) non_finite.push_back(row);
  }
  return non_finite;
}

}  // namespace samebit
