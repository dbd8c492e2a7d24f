// Stands in for fused_token_ops.cpp in a build without CUDA.
#include "launcher/model/token_ops.h"

namespace seqweave::launcher {

std::unique_ptr<const TokenOps> fastest_token_ops(c10::Device /*device*/, at::ScalarType type,
                                                  double epsilon) {
  return std::make_unique<TokenOps>(type, epsilon);
}

}  // namespace seqweave::launcher
