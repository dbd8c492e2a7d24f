// The backends for NVIDIA GPUs. A build without CUDA has their declarations too, so that it plans
// and refuses as any other.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attention/kernels/params.h"
#include "attention/spec/spec.h"

namespace seqweave::attention {

/// The refusal of a kernel that a build for this GPU would have.
inline constexpr std::string_view kNoCodeForGpu = "has no code for this GPU in this build";

class GpuBackend : public Backend {
 public:
  explicit GpuBackend(Kernel kernel) : kernel_(kernel) {}

  /// The vendors' dropout would depend on the mesh, and they would round a ring's partial results.
  [[nodiscard]] std::vector<std::string> features() const final {
    if (kernel_ == Kernel::kCudnn)
      return {"causal", "scale", "parts", "unequal_lengths", "value_dim"};
    if (kernel_ == Kernel::kFlashAttention)
      return {"causal", "scale", "window", "parts", "unequal_lengths", "window_sides"};
    return {std::begin(kernels::kFeatures), std::end(kernels::kFeatures)};
  }

 private:
  Kernel kernel_;
};

std::shared_ptr<const Backend> gpu_backend(Kernel kernel);

/// The kernels to try before the tiled one. None on a CPU, or in a build without CUDA.
std::span<const Kernel> fastest_first(c10::Device device);
/// The same for one call, whose shape may suit another order.
std::span<const Kernel> fastest_first(const AttentionSpec& spec);

}  // namespace seqweave::attention
