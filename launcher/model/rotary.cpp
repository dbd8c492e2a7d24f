#include "launcher/model/rotary.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>

#include <numbers>

namespace seqweave::launcher {
namespace {

at::Tensor frequencies(const ModelConfig& model, c10::Device device) {
  const at::Tensor exponents =
      at::arange(0, model.head_dim, 2, at::device(device).dtype(at::kDouble)).div(-model.head_dim);
  const at::Tensor plain = at::pow(model.rope_theta, exponents);
  const RopeScaling& scaling = model.rope_scaling;
  at::Tensor scaled = plain.div(scaling.factor);
  if (!scaling.original_max_position_embeddings) return scaled;
  // Llama 3 leaves the frequencies that turn often within the original context, and blends between.
  const at::Tensor turns = plain.mul(
      static_cast<double>(*scaling.original_max_position_embeddings) / (2 * std::numbers::pi));
  const at::Tensor plain_share = turns.sub(scaling.low_freq_factor)
                                     .div(scaling.high_freq_factor - scaling.low_freq_factor)
                                     .clamp(0, 1);
  return scaled.lerp(plain, plain_share);
}

}  // namespace

Rotary::Rotary(const ModelConfig& model, const at::Tensor& positions) {
  // In float32, an angle at position 1M would be off by several degrees.
  const at::Tensor angles = positions.to(at::kDouble).outer(frequencies(model, positions.device()));
  cos = angles.cos().to(at::kFloat);
  sin = angles.sin().to(at::kFloat);
}

}  // namespace seqweave::launcher
