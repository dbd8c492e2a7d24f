// What a decoder layer does to each token between its matrix products, with gradients.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace seqweave::launcher {

struct Normalised {
  at::Tensor sum;
  at::Tensor output;
};

/// These are made of ATen operations.
class TokenOps {
 public:
  TokenOps(at::ScalarType type, double epsilon) : type(type), epsilon(epsilon) {}
  TokenOps(const TokenOps&) = delete;
  TokenOps& operator=(const TokenOps&) = delete;
  virtual ~TokenOps() = default;

  /// RMSNorm of the float32 `stream` plus `branch`, which may be undefined.
  [[nodiscard]] virtual Normalised normalise(const at::Tensor& stream, const at::Tensor& branch,
                                             const at::Tensor& gain) const;

  /// Turns column i of [batch, tokens, heads, dim] with column i + dim / 2, as Transformers does.
  /// The angles' tables are float32 [tokens, dim / 2].
  [[nodiscard]] virtual at::Tensor rotate(const at::Tensor& heads, const at::Tensor& cos,
                                          const at::Tensor& sin) const;

  /// silu(gate) * up
  [[nodiscard]] virtual at::Tensor gated(const at::Tensor& gate, const at::Tensor& up) const;

  const at::ScalarType type;  ///< Of all but the stream.
  const double epsilon;
};

/// In 16 bits on a GPU, these run one kernel each wherever the widths allow it.
std::unique_ptr<const TokenOps> fastest_token_ops(c10::Device device, at::ScalarType type,
                                                  double epsilon);

}  // namespace seqweave::launcher
