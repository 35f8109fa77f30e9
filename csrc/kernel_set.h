// The interface between code built for one instruction set (kernels/) and the rest.
//
// Only plain data crosses it. Kernels trust their arguments: matrix.cpp, tensors.cpp, batch.cpp and
// program.cpp check shapes and bounds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "integer_layout.h"
#include "thread_pool.h"

namespace samebit {

// Constants of the arithmetic. Changing any of them changes answers.
constexpr int kSegment = 128;
constexpr int kSumLanes = 16;
constexpr int kWeightGroup = 64;  // how many int8 numbers share a scale

// How many inputs of a compressed matrix share their tables. See kernels/compressed.h.
constexpr int kCompressedBlock = 64;

// Row-wise ops (norms, residuals) that are still to be applied to a row. They are fused into the
// job that first reads the row, which saves a barrier for each and finds the row in cache.
struct RowWork {
  void (*run)(const void* context, int row) = nullptr;
  const void* context = nullptr;
};

// [count][width] floats, contiguous.
struct Rows {
  float* data;
  int count;
  int width;
  // Only the input of a matrix product may have these, and not both.
  RowWork pending = {};
  const int* order = nullptr;  // [count]: where in `data` each row lies, or null if in order
};

enum class CacheType { kF16, kFp8 };

constexpr int kMostExperts = 4096;

// FP8 values widen to their value divided by this, so their stored scales are multiplied by it.
constexpr float kFp8Factor = 256.0f;

// A weight matrix as [panel][input][KernelSet::panel_width outputs], zero past the last output.
struct PackedMatrix {
  std::byte* data;
  WeightType type;
  int outputs;
  int inputs;
  size_t panel_bytes;
  float* scales;  // [panel][groups][panel_width]
  int group;      // how many inputs share a scale
  int groups;     // zero unless the type is FP8 or int8
  // Null unless the matrix is compressed. Then it is [panel][segment], and points to the lines of
  // each segment that could not be compressed.
  const std::byte* const* uncompressed;
  IntegerLayout integers;  // this and segment_bytes are for kIntegers and kInt16
  int segment_bytes;
  const int32_t* input_order;  // the input that each column multiplies, or null if in order
};

// One of several matrix products that share an input.
struct Projection {
  const PackedMatrix* weight;
  const float* bias;  // [outputs], or null
  float* out;         // [rows][outputs]
};

// One expert's matrix, and the consecutive rows of the input that it multiplies.
struct ExpertProjection {
  Projection projection;
  int first_row, rows;
  const int* out_rows;  // [rows]: the row of the output that each gives
};

// One layer of the KV cache is [stripe][head][keys, then values][tile]. A tile is 16 consecutive
// slots, and holds their scales and then their numbers:
//
//   keys:    float scales[16]; Element numbers[head_dim][16]      scores vectorise across positions
//   values:  float scales[16]; Element numbers[16][value_width]   outputs vectorise across channels
//
// A stripe is 16 tiles. Within it, one head's keys are contiguous, which suits the hardware
// prefetcher, and the cache still takes RAM only as it fills.
constexpr int kTileSlots = 16;
constexpr int kStripeSlots = 16 * kTileSlots;
constexpr int kLargestHeadDim = 1024;

struct KVLayout {
  std::byte* data;
  CacheType type;
  int heads;
  int head_dim;
  int value_width;  // head_dim, rounded up to whole vectors
  size_t key_tile_bytes, value_tile_bytes;

  // These must always be inlined, or the linker might use one instruction set's copy for all.
  [[gnu::always_inline]] std::byte* key_tile(size_t head, size_t slot) const {
    return stripe(head, slot) + slot % kStripeSlots / kTileSlots * key_tile_bytes;
  }
  [[gnu::always_inline]] std::byte* value_tile(size_t head, size_t slot) const {
    return stripe(head, slot) + kStripeSlots / kTileSlots * key_tile_bytes +
           slot % kStripeSlots / kTileSlots * value_tile_bytes;
  }
  [[gnu::always_inline]] std::byte* stripe(size_t head, size_t slot) const {
    return data + (slot / kStripeSlots * heads + head) * (kStripeSlots / kTileSlots) *
                      (key_tile_bytes + value_tile_bytes);
  }
};

// Consecutive positions of a sequence that lie in consecutive slots of one tile.
struct SlotRun {
  int position;
  int slot;
  int count;
};

// The rows of a batch that belong to one sequence.
struct ChunkView {
  int first_row;
  int rows;
  int start;            // the first row's position
  const SlotRun* runs;  // in order, from a position that the first row sees or an earlier one
  int run_count;
};

// A bias that was added to the keys before RoPE. It is left out of the cache, and its contribution
// is added to the scores.
struct KeyBias {
  const float* values;     // [heads][head_dim], or null
  const float* rotations;  // as Rotary::table gives them
};

// The inputs and outputs of one layer's attention over a batch.
struct AttentionArgs {
  Rows queries;
  Rows keys;  // these two have no rows if the cache already holds them
  Rows values;
  float* out;  // shaped as the queries
  KVLayout cache;
  KeyBias key_bias;
  int window;          // how many positions a row attends to, including its own
  float scale;         // of the queries
  const float* sinks;  // [query heads]: a score that has no value, or null
  const ChunkView* chunks;
  int chunk_count;
  const int* row_positions;  // [rows]
  const int* row_ends;       // [rows]: the end of the positions that each sees, or null if causal
  const int* row_slots;      // [rows]
  uint8_t* row_finite;       // [rows], cleared where a key or value is not finite
};

// The inputs and outputs of one encoder layer's attention. All four arrays have one shape.
struct EncoderAttentionArgs {
  Rows queries;
  float *keys, *values, *out;
  int head_dim;
  float scale;                 // of the queries
  const float* distance_bias;  // [heads][2 * reach + 1], or null
  int reach;
  const ChunkView* chunks;
  int chunk_count;
  int part, parts;  // it does only this share of the work
};

// A recurrent state is [value head][history, then memory]. The history is the inputs of the head's
// query, key and value in the last `taps` - 1 positions. The memory is a [key_dim][value_dim]
// matrix, cut into strips of columns that are each contiguous.
constexpr int kStripPanels = 2;  // a strip's width, in KernelSet::panel_width
constexpr int kWidestStrip = 64;
constexpr int kLargestStateDim = 256;
constexpr int kMostTaps = 8;

struct StateLayout {
  float* data;
  int heads, key_dim, value_dim, taps;
  size_t history_floats, head_floats;
};

// The state after the first `rows` rows of a chunk goes to `slot`.
struct StateWrite {
  int rows;
  int slot;
};

struct StateView {
  int first_row;
  int read;                  // the slot of the state before the chunk, or -1 for zeros
  const StateWrite* writes;  // ascending; the last one ends the chunk
  int write_count;
};

// The inputs and outputs of one gated delta layer over a batch.
struct DeltaArgs {
  Rows mixed;  // all heads' queries, then their keys, then their values
  Rows steps;  // this and `strengths` are [rows][value heads]
  Rows strengths;
  float* out;  // [rows][state.heads][value_dim]
  StateLayout state;
  int key_heads;
  int first_head;        // the value head that is first in `state`
  const float* filters;  // [taps][mixed.width]
  const float *rates, *step_biases;
  const StateView* chunks;
  int chunk_count;
  uint8_t* row_finite;
};

// top_p sums integer masses in units of 1 / kMassUnit, so the order of the sums cannot matter.
constexpr float kMassUnit = 0x1p40f;

// With the token id, this determines the sampler's noise.
struct NoiseKey {
  uint64_t seed;
  uint32_t choice;
  uint32_t position;
};

// Computes several products of `x`. All their weights must need `x` prepared in the same way.
using DenseLinear = void (*)(ThreadPool&, Rows x, const Projection* projections, int count);
// The same for experts, whose matrices must also have one shape.
using ExpertLinear = void (*)(ThreadPool&, Rows x, const ExpertProjection* projections, int count);

struct Linear {
  DenseLinear dense;
  ExpertLinear experts;
};

struct IntegerLinears {
  Linear int8, integers, coarse, int16;
};

using NormKernel = void(const float* x, int width, const float* weight, float epsilon, float* out);
using ActivationKernel = void(const float* x, int width, float* out);
using ElementwiseKernel = void(const float* a, const float* b, int width, float* out);

template <class Kernel>
struct Named {
  const char* name;
  Kernel* kernel;
};

// The kernels that were compiled for one instruction set.
struct KernelSet {
  const char* name;
  int panel_width;

  // Copies `count` rows of a row-major matrix into `matrix`, from output `first` on.
  void (*pack)(const PackedMatrix& matrix, int first, int count, const std::byte* source);
  // Rounds a finite row to FP8, and returns its scale.
  float (*quantize_fp8)(const float* x, int count, uint8_t* out);
  // These quantize a finite row into row `output` of `matrix`. pack_int16 returns false if the
  // matrix has too few bits for the row.
  void (*pack_int4)(const PackedMatrix& matrix, int output, const float* row);
  void (*pack_int8)(const PackedMatrix& matrix, int output, const float* row);
  bool (*pack_int16)(const PackedMatrix& matrix, int output, const float* row);
  void (*pack_integers)(const PackedMatrix& matrix, int output, IntegerRow row);
  size_t (*compressed_block_bytes)(WeightType);
  // Compresses one segment of a bfloat16 or FP8 panel. Returns false if it does not fit its tables.
  bool (*compress_segment)(WeightType, const std::byte* plain, int depth, std::byte* compressed);
  // Writes the values of one panel as [panel_width][inputs].
  void (*read_panel)(const PackedMatrix& matrix, int panel, float* rows);
  void (*embed)(ThreadPool&, const PackedMatrix& table, const int* token_ids, Rows out);
  Linear linear_floats;
  IntegerLinears integer_linears;
  void (*attention)(ThreadPool&, const AttentionArgs&);
  void (*encoder_attention)(ThreadPool&, const EncoderAttentionArgs&);
  void (*gated_delta)(ThreadPool&, const DeltaArgs&);

  // Does the rows' pending work.
  void (*finish)(ThreadPool&, Rows);
  // These work on one row of `width`. The first three are lists, which end with an unnamed entry.
  const Named<NormKernel>* norms;
  const Named<ActivationKernel>* activations;
  const Named<ElementwiseKernel>* elementwise;
  // out = fma(scale, b, a). `out` may be `a`.
  void (*add_scaled)(const float* a, const float* b, int width, float scale, float* out);
  void (*scale)(const float* x, int width, float factor, float* out);
  // out = cap * tanh(x / cap). `out` may be `x`.
  void (*soft_cap)(const float* x, int width, float cap, float* out);
  // Rotates one head. `rotation` is [width]: the row's cosines, then its sines.
  void (*rope)(const float* x, int width, const float* rotation, float* out);
  // Writes the `chosen` best experts' numbers, and then their weights.
  void (*route)(const float* logits, int experts, int chosen, bool renormalizes, float* out);

  // The sampler's passes over a whole vocabulary.
  bool (*all_finite)(const float* x, int count);
  float (*maximum)(const float* x, int count);
  float (*sum_exp)(const float* x, int count, float peak);
  // scores = (logits - peak) / temperature, and weights = exp(scores).
  void (*temper)(const float* logits, int count, float peak, float temperature, float* scores,
                 float* weights);
  int64_t (*total_mass)(const float* weights, int count);
  int (*count_above)(const float* x, int count, float threshold);
  void (*random_bits)(NoiseKey key, const uint32_t* token_ids, int count, uint64_t* out);

  // Peak bandwidth and FLOPS, for benchmarks. Each returns a value so that it is not optimized out.
  float (*read_memory)(const float* x, size_t count, int streams);
  float (*multiply_add)(int64_t operations);
};

}  // namespace samebit
