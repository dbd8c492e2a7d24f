// Activation checkpointing of a decoder layer.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "src/training/host_store.h"
#include "src/training/sizes.h"

namespace seqweave::detail {

/// Three maps of [batch, tokens, ...] tensors. The outer two may get a tile of tokens at a time.
struct LayerParts {
  std::function<Tensors(const at::Tensor& input, int64_t first_token)> before;
  std::function<at::Tensor(const Tensors&)> across_tokens;
  /// Without `needs_values`, only the shape and the history of its result are used.
  std::function<at::Tensor(const at::Tensor& input, const at::Tensor& attended, bool needs_values)>
      after;

  at::Tensor operator()(const at::Tensor& input) const {
    const at::Tensor attended = across_tokens(before(input, 0));
    return after(input, attended, /*needs_values=*/true);
  }
};

struct Recomputation {
  /// Whether the attention in `across_tokens` runs on backends, and so need not run again.
  bool keeps_attention = false;
  int64_t tile_tokens = kRecomputedTokens;  ///< Over all samples.
  /// With it, what is kept waits there. All layers of a pass share it.
  std::shared_ptr<HostStore> offload{};
};

/// Keeps only `input` and attention's result for backward, which computes the rest again.
at::Tensor recomputed(const at::Tensor& input, const LayerParts& parts, const Recomputation& how);

}  // namespace seqweave::detail
