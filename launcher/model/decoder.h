#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/model/parameter.h"
#include "launcher/model/token_ops.h"
#include "seqweave/config.h"
#include "seqweave/heads.h"
#include "seqweave/sharding.h"

namespace seqweave::launcher {

/// Of the whole model.
double count_weights(const ModelConfig& model);

/// The embedding of `pad_token_id`, which look-ups do not train. Unset outside the vocabulary.
std::optional<int64_t> padding_row(const ModelConfig& model);

/// A Llama-style decoder. Its projections are split by column, then by row, over the model group.
/// Its parameters have no values until they are drawn or loaded.
class Decoder {
 public:
  Decoder(const Config& config, Mesh mesh);
  ~Decoder();
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// [batch, local tokens, vocabulary]. The decoder must outlive the backward pass.
  [[nodiscard]] at::Tensor logits(const ShardedBatch& batch, uint64_t dropout_seed);

  /// The same as `token_weighted_loss` of those, but no logits are kept.
  [[nodiscard]] at::Tensor loss(const ShardedBatch& batch, uint64_t dropout_seed,
                                const at::Tensor& valid_tokens);

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }

 private:
  struct LayerWeights;
  struct Inputs;

  [[nodiscard]] LayerWeights make_layer(const Config& config, int64_t index);
  at::Tensor add_whole(std::string name, std::vector<int64_t> shape, Split split = Split::kWhole);
  at::Tensor add_shard(std::string name, std::vector<int64_t> shape, int64_t dim, HeadRange part);

  [[nodiscard]] at::Tensor last_hidden(const ShardedBatch& batch, uint64_t dropout_seed);
  [[nodiscard]] at::Tensor run_layer(LayerWeights& weights, const at::Tensor& hidden,
                                     const Inputs& inputs) const;
  [[nodiscard]] std::vector<at::Tensor> make_qkv(const LayerWeights& weights,
                                                 const at::Tensor& hidden, const Inputs& inputs,
                                                 int64_t first_token) const;
  [[nodiscard]] at::Tensor finish_layer(const LayerWeights& weights, const at::Tensor& hidden,
                                        const at::Tensor& attended, bool needs_values) const;

  ModelConfig model_;
  Mesh mesh_;
  std::unique_ptr<const TokenOps> ops_;
  bool recompute_;
  bool offload_;
  bool causal_;
  std::vector<Parameter> parameters_;
  at::Tensor embedding_, final_norm_, unembedding_;
  std::vector<LayerWeights> layers_;
};

}  // namespace seqweave::launcher
