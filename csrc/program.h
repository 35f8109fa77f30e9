#pragma once

#include <climits>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batch.h"
#include "rotary.h"
#include "tensors.h"

namespace samebit {

// Row-major floats that their owner keeps.
struct Table {
  std::shared_ptr<const float> data;
  int rows, width;
};

enum class LookUp { kToken, kPosition, kTokenType };

// A forward pass, recorded once and then run for each batch in a single call, without the GIL.
// Shapes are checked as ops are recorded, and a batch's bounds before the first op runs.
class Program {
 public:
  using BufferPtr = std::shared_ptr<Buffer>;
  using MatrixPtr = std::shared_ptr<Matrix>;
  using Bias = std::optional<std::vector<float>>;
  using RotatedBias = std::optional<std::pair<std::vector<float>, std::shared_ptr<Rotary>>>;
  using Experts = std::pair<std::vector<MatrixPtr>, std::vector<Bias>>;

  Program(std::shared_ptr<Device> device, int capacity);

  // `factor` scales the table's rows, and not prompt embeddings.
  void embed(MatrixPtr table, double factor, BufferPtr out);
  void linear(BufferPtr x, std::vector<MatrixPtr> weights, std::vector<Bias> biases,
              std::vector<BufferPtr> outs);
  // Normalises each run of weight.size() channels.
  void norm(const std::string& kind, BufferPtr x, std::vector<float> weight, double epsilon,
            Bias bias, BufferPtr out);
  void activate(const std::string& kind, BufferPtr x, BufferPtr out);
  // An `a` of width 1 stands for that value in every channel.
  void elementwise(const std::string& kind, BufferPtr a, BufferPtr b, BufferPtr out);
  void scale(BufferPtr x, double factor, BufferPtr out);
  void clamp(BufferPtr x, float low, float high, BufferPtr out);
  // An image's rows have `parts` parts as wide as `x`. Part 0 replaces a row, and others are added.
  void image_features(BufferPtr x, int part, int parts, BufferPtr out);
  // Takes `count` channels from `start` on, out of each run of `period` channels.
  void columns(BufferPtr x, int start, int count, int period, BufferPtr out);
  void rotations(std::shared_ptr<Rotary> rotary, BufferPtr out);
  // Rotates some channels of each head, from `first` on, and copies the rest.
  void rope(BufferPtr x, BufferPtr rotations, int head_dim, int first, BufferPtr out);
  // `key_bias` is a bias and the RoPE that rotated it. It is left out of the cache. Without keys
  // and values, it reads what an earlier op has written to the cache.
  void attention(BufferPtr queries, BufferPtr keys, BufferPtr values,
                 std::shared_ptr<KVLayer> cache, std::optional<int> window,
                 std::optional<double> scale, RotatedBias key_bias, Bias sinks, bool is_two_way,
                 BufferPtr out);
  // `filters` is [tap][channel]. The state's heads are the value heads from `first_head` on.
  void gated_delta(BufferPtr mixed, BufferPtr steps, BufferPtr strengths,
                   std::shared_ptr<StateLayer> state, int first_head, std::vector<float> filters,
                   std::vector<float> rates, std::vector<float> step_biases, BufferPtr out);

  // These three are in experts.cpp. A row of `routes` has its experts, and then their weights.
  void route(BufferPtr logits, bool renormalizes, Bias expert_scales, BufferPtr routes);
  // A row of an output has the results of its experts in turn. So may a row of `x`.
  void expert_linear(BufferPtr x, BufferPtr routes, std::vector<Experts> layers,
                     std::vector<BufferPtr> outs);
  void combine(BufferPtr x, BufferPtr routes, BufferPtr out);

  // These three are in encoder.cpp. With a `padding_id`, positions count as in RoBERTa.
  void look_up(Table table, LookUp by, std::optional<int> padding_id, BufferPtr out);
  void encoder_attention(BufferPtr queries, BufferPtr keys, BufferPtr values, int head_dim,
                         Bias distance_bias, BufferPtr out);
  // Writes only the first row of each chunk.
  void pool(const std::string& kind, BufferPtr x, BufferPtr out);

  void collective(BufferPtr x, Collective function, BufferPtr out);
  // From here on only the kept rows are computed. `live` are the buffers that later ops read.
  void narrow(std::vector<BufferPtr> live);
  // Ends a stage. The stages of a batch are run one call at a time, in order.
  void pause(BufferPtr x);

  // A stage that is only an encoder's attention may run in several parts.
  struct Piece {
    int stage, part, parts;
  };

  // Returns the rows whose keys or values were not finite.
  std::vector<int> run(const std::vector<ChunkInput>& chunks, int block_size,
                       std::vector<int> kept_rows, Piece piece);

 private:
  using DeviceLock = Device::DeviceLock;

  using Op = std::function<void(const DeviceLock&, Batch&)>;

  // Consecutive row-wise ops. They are fused, and run one row at a time.
  struct RowOps {
    void operator()(int row) const {
      for (const auto& op : ops) op(row);
    }

    std::vector<std::function<void(int row)>> ops;
    int width = 0;  // of the widest
  };

  void push(Op op);
  void push_row_op(int width, std::function<void(int row)> op);
  void expect(const BufferPtr& buffer, int width) const;

  std::shared_ptr<Device> device_;
  int capacity_;
  int input_width_ = 0, feature_width_ = 0;
  // The tightest bounds among the ops. `slots_` is for layers without and with a window.
  int vocabulary_ = INT_MAX, slots_[2] = {INT_MAX, INT_MAX};
  int widest_window_ = 0, longest_ = INT_MAX;
  bool needs_whole_texts_ = false;
  std::optional<int> state_slots_;
  std::vector<Op> ops_;
  std::vector<size_t> stage_starts_ = {0};  // in `ops_`
  RowOps last_ops_;  // the row-wise ops recorded since the last entry of `ops_`
};

}  // namespace samebit
