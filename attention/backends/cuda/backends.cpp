#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/backends/cuda/fused.h"
#include "attention/spec/derived.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

/// Whether a call is a few short waves of tiles, in which the start and end of our persistent
/// kernels outweigh their faster steps. Below that, ours gain by splitting their lists.
bool suits_cudnn_on_hopper(const AttentionSpec& spec) {
  constexpr int64_t kTile = 128;
  const int64_t tokens = held_tokens(spec.queries);
  // cuDNN compiles for each shape, so lengths that vary freely must stay with ours.
  if (tokens < 1024 || tokens >= 2048 || tokens % kTile != 0 || tokens != held_tokens(spec.keys) ||
      spec.options.precision == ProductPrecision::kEightBit) {
    return false;
  }
  const int64_t tiles = spec.batch * spec.heads.count * (tokens / kTile);
  const int64_t wave = device_attribute(spec.device, cudaDevAttrMultiProcessorCount);
  return tiles > wave / 8 && tiles <= (spec.q.width > kTile ? 1 : 3) * wave;
}

}  // namespace

int device_attribute(c10::Device device, cudaDeviceAttr attribute) {
  int value = 0;
  const cudaError_t status = cudaDeviceGetAttribute(&value, attribute, device.index());
  if (status != cudaSuccess) fail("cannot query {}: {}", device.str(), cudaGetErrorString(status));
  return value;
}

std::shared_ptr<const Backend> gpu_backend(Kernel kernel) {
  if (kernel == Kernel::kHopper) return hopper_backend();
  if (kernel == Kernel::kPortable) return portable_backend();
  return kernel == Kernel::kCudnn ? cudnn_backend() : flash_attention_backend();
}

std::span<const Kernel> fastest_first(c10::Device device) {
  using enum Kernel;
  static constexpr std::array kOnHopper{kHopper, kCudnn, kFlashAttention, kPortable};
  static constexpr std::array kAfterHopper{kCudnn, kFlashAttention, kPortable};
  // Before Hopper cuDNN has no edge, and it compiles for each new shape.
  static constexpr std::array kBeforeHopper{kFlashAttention, kPortable, kCudnn};
  if (!device.is_cuda()) return {};
  const int major = device_attribute(device, cudaDevAttrComputeCapabilityMajor);
  if (major == 9) return kOnHopper;
  return major > 9 ? kAfterHopper : kBeforeHopper;
}

std::span<const Kernel> fastest_first(const AttentionSpec& spec) {
  using enum Kernel;
  static constexpr std::array kCudnnFirst{kCudnn, kHopper, kFlashAttention, kPortable};
  const std::span<const Kernel> usual = fastest_first(spec.device);
  const bool is_hopper = !usual.empty() && usual.front() == kHopper;
  return is_hopper && suits_cudnn_on_hopper(spec) ? kCudnnFirst : usual;
}

std::string fused_refusal(const AttentionSpec& spec, int max_head_dim) {
  if (spec.q.type != at::kBFloat16 && spec.q.type != at::kHalf) return "needs bfloat16 or float16";
  if (device_attribute(spec.device, cudaDevAttrComputeCapabilityMajor) < 8) {
    return "needs a GPU of compute capability 8.0 or later";
  }
  if (std::max(spec.q.width, spec.v.width) > max_head_dim) {
    return fmt::format("takes head dims up to {}", max_head_dim);
  }
  return {};
}

bool is_vectorised(const at::Tensor& heads) {
  constexpr int64_t kVector = kernels::kVectorElements;
  const int64_t dim = heads.size(3);
  bool aligned = dim % kVector == 0 && heads.stride(3) == 1 &&
                 heads.stride(1) < kernels::kMaxTokenStride &&
                 reinterpret_cast<uintptr_t>(heads.const_data_ptr()) % (2 * kVector) == 0;
  for (int64_t axis = 0; axis < 3; ++axis) {
    aligned = aligned && heads.stride(axis) > 0 && heads.stride(axis) % kVector == 0;
  }
  return aligned;
}

at::Tensor vectorised(const at::Tensor& heads) {
  if (is_vectorised(heads)) return heads;
  constexpr int64_t kVector = kernels::kVectorElements;
  const int64_t dim = heads.size(3);
  at::Tensor copy = heads.new_zeros(
      {heads.size(0), heads.size(1), heads.size(2), (dim + kVector - 1) / kVector * kVector});
  copy.narrow(3, 0, dim).copy_(heads);
  return copy;
}

}  // namespace seqweave::attention
