// Stands in for this folder in a build without CUDA.
#include "attention/backends/cuda/backends.h"
#include "attention/backends/cuda/top_k.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

class AbsentBackend final : public GpuBackend {
 public:
  using GpuBackend::GpuBackend;

  [[nodiscard]] std::string refusal(const AttentionSpec& /*spec*/) const override {
    return "is not in this build of Seqweave, which was built without CUDA";
  }
  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    fail("the kernel {}", refusal(problem.spec));
  }
  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& /*inputs*/) const override {
    fail("the kernel {}", refusal(problem.spec));
  }
};

}  // namespace

std::shared_ptr<const Backend> gpu_backend(Kernel kernel) {
  return std::make_shared<AbsentBackend>(kernel);
}

std::span<const Kernel> fastest_first(c10::Device /*device*/) {
  return {};
}

std::span<const Kernel> fastest_first(const AttentionSpec& /*spec*/) {
  return {};
}

bool add_block_sums_on_gpu(const AttentionSpec& /*spec*/, Side /*side*/,
                           const at::Tensor& /*tensor*/, const at::Tensor& /*sums*/) {
  return false;
}

bool choose_on_gpu(const AttentionSpec& /*spec*/, const at::Tensor& /*queries*/,
                   const std::vector<TokenRun>& /*rows*/, const at::Tensor& /*key_sums*/,
                   const at::Tensor& /*best*/) {
  return false;
}

}  // namespace seqweave::attention
