#pragma once

#include <cstdint>
#include <vector>

#include "launcher/parameter.h"
#include "seqweave/config.h"
#include "seqweave/heads.h"
#include "seqweave/sharding.h"

namespace seqweave::launcher {

/// A Llama-style decoder. Its projections are split by column, then by row, over the model group.
/// For a seed, every mesh starts from the same weights.
class Decoder {
 public:
  Decoder(const Config& config, Mesh mesh);
  ~Decoder();
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// [batch, local tokens, vocabulary]. The decoder must outlive the backward pass.
  [[nodiscard]] at::Tensor logits(const ShardedBatch& batch, uint64_t dropout_seed);

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  /// Of the whole model.
  [[nodiscard]] int64_t num_weights() const { return num_weights_; }

 private:
  struct Block;
  struct Inputs;

  [[nodiscard]] Block make_block(const Config& config, int64_t layer);
  at::Tensor add_norm();
  at::Tensor add_matrix(int64_t rows, int64_t columns, Split split, int64_t dim = 0,
                        HeadRange part = {});

  [[nodiscard]] at::Tensor run_block(Block& block, const at::Tensor& hidden,
                                     const Inputs& inputs) const;
  [[nodiscard]] at::Tensor attend(Block& block, const at::Tensor& x, const Inputs& inputs) const;
  [[nodiscard]] at::Tensor normalised(const at::Tensor& hidden, const at::Tensor& gain) const;

  ModelConfig model_;
  Mesh mesh_;
  at::ScalarType type_;
  bool recompute_;
  bool causal_;
  int64_t seed_;
  std::vector<Parameter> parameters_;
  int64_t num_weights_ = 0;
  at::Tensor embedding_, final_norm_, unembedding_;
  std::vector<Block> blocks_;
};

}  // namespace seqweave::launcher
