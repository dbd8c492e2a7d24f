#include "launcher/model/token_ops.h"

#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

namespace seqweave::launcher {

Normalised TokenOps::normalise(const at::Tensor& stream, const at::Tensor& branch,
                               const at::Tensor& gain) const {
  const at::Tensor sum = branch.defined() ? stream.add(branch) : stream;
  return {.sum = sum, .output = at::rms_norm(sum, gain.sizes(), gain, epsilon).to(type)};
}

at::Tensor TokenOps::rotate(const at::Tensor& heads, const at::Tensor& cos,
                            const at::Tensor& sin) const {
  const at::Tensor pairs = heads.unflatten(3, {2, cos.size(1)});
  const auto by_token = [](const at::Tensor& table) { return table.unsqueeze(1).unsqueeze(1); };
  const at::Tensor partners = at::stack({pairs.select(3, 1).neg(), pairs.select(3, 0)}, 3);
  return pairs.mul(by_token(cos)).addcmul(partners, by_token(sin)).to(type).flatten(3);
}

at::Tensor TokenOps::gated(const at::Tensor& gate, const at::Tensor& up) const {
  return at::silu(gate).mul(up);
}

}  // namespace seqweave::launcher
