#pragma once

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <vector>

namespace seqweave {

using Tensors = std::vector<at::Tensor>;

/// The type that sums of `type` are kept in: float32 for 16-bit floats.
inline at::ScalarType sum_type(at::ScalarType type) {
  return type == at::kBFloat16 || type == at::kHalf ? at::kFloat : type;
}

inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(sum_type(tensor.scalar_type()));
}

/// An uninitialised [batch, tokens, heads, dim] tensor with no gaps.
inline at::Tensor empty_heads(const at::Tensor& like, at::IntArrayRef sizes, bool token_major) {
  if (!token_major) return like.new_empty(sizes);
  return like.new_empty({sizes[1], sizes[0], sizes[2], sizes[3]}).transpose(0, 1);
}

/// The same in the order of `like`, so that neither exchange nor caller has to transpose it.
inline at::Tensor empty_heads_like(const at::Tensor& like) {
  return empty_heads(like, like.sizes(), like.stride(1) > like.stride(0));
}

/// Zeros in float32 or wider, in the order of `like`.
inline at::Tensor zero_sums_like(const at::Tensor& like) {
  return empty_heads(like.new_empty({0}, sum_type(like.scalar_type())), like.sizes(),
                     like.stride(1) > like.stride(0))
      .zero_();
}

}  // namespace seqweave

/// Messages show a tensor as its type, shape and device: "Float [2, 16] on cpu".
template <>
struct fmt::formatter<at::Tensor> : fmt::formatter<std::string> {
  auto format(const at::Tensor& tensor, fmt::format_context& context) const {
    return fmt::formatter<std::string>::format(
        tensor.defined() ? fmt::format("{} {} on {}", c10::toString(tensor.scalar_type()),
                                       tensor.sizes().vec(), tensor.device().str())
                         : "undefined",
        context);
  }
};
