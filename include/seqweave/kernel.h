#pragma once

#include <string_view>

namespace seqweave {

/// The code that computes `flash` and `block_sparse` attention.
enum class Kernel {
  kAuto,            ///< The fastest one that honours the options.
  kTiled,           ///< ATen operations: any device and dtype, and a bias.
  kPortable,        ///< Seqweave's tensor-core kernel for sm_80 and later.
  kFlashAttention,  ///< PyTorch's FlashAttention.
  kCudnn,           ///< PyTorch's cuDNN attention.
  kHopper,          ///< Seqweave's kernel for sm_90.
};

/// The name that `attention.kernel` takes in a config.
constexpr std::string_view kernel_name(Kernel kernel) {
  switch (kernel) {
    case Kernel::kTiled:
      return "tiled";
    case Kernel::kPortable:
      return "portable";
    case Kernel::kFlashAttention:
      return "flash_attention";
    case Kernel::kCudnn:
      return "cudnn";
    case Kernel::kHopper:
      return "hopper";
    case Kernel::kAuto:
      break;
  }
  return "auto";
}

}  // namespace seqweave
