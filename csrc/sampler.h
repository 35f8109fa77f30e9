// Computes logits from final hidden states, then samples tokens and computes logprobs. No row's
// result depends on another row.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "matrix.h"
#include "tensors.h"

namespace samebit {

// How to sample one token. The fields are documented at samebit.sampling.SamplerInput.
struct SamplerInput {
  NoiseKey noise;
  double temperature, top_p, min_p;
  std::optional<int> top_k;
  double repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<int> prompt_ids, output_ids;
  std::vector<std::pair<int, double>> biases;
  std::vector<int> banned_ids;
  std::optional<std::vector<int>> allowed_ids;
  std::optional<std::vector<uint8_t>> allowed_bits;
  bool processed_logprobs;
  std::optional<int> forced_id;
};

// A request to sample or score a token at one row of the batch.
struct LogitsRequest {
  int row;
  std::variant<int, SamplerInput> token;  // a known token to score, or how to sample one
  std::optional<int> num_logprobs;        // logprobs are computed only if this is given
};

// A token with its logprob, its rank and the top logprobs.
struct SamplerOutput {
  int token_id = 0;
  float logprob = 0.0f;
  int rank = 0;
  std::vector<std::pair<int, float>> top;
};

// Under tensor parallelism, gathers the full logits from this rank's shard of them.
struct Join {
  int vocabulary;
  Collective function;
};

// With a `cap`, logits become cap * tanh(logit / cap).
// A request's result is empty if its logits are not finite, or if every token is masked.
std::vector<std::optional<SamplerOutput>> sample_tokens(Device& device, const Matrix& head,
                                                        const Buffer& hidden,
                                                        const std::vector<LogitsRequest>& requests,
                                                        const std::optional<Join>& join,
                                                        std::optional<float> cap);

}  // namespace samebit
