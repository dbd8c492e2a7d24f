// From run-time parameters to a compiled kernel.
#pragma once

#include <climits>

#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::sm80 {

/// The compile-time choices of a kernel.
template <class ElementType, int kHeadDim, bool kWithDropout>
struct Variant {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kDropout = kWithDropout;
};

/// Returns `launch(Variant<...>{})` for the variant that serves `params`.
template <class Launch>
cudaError_t with_variant(const AttentionParams& params, Launch launch) {
  const auto with_dim = [&](auto element, auto dropout) {
    using Element = decltype(element);
    switch (padded_head_dim(params.head_dim)) {
      case 64:
        return launch(Variant<Element, 64, decltype(dropout)::value>{});
      case 128:
        return launch(Variant<Element, 128, decltype(dropout)::value>{});
      default:
        return launch(Variant<Element, 256, decltype(dropout)::value>{});
    }
  };
  const auto with_dropout = [&](auto element) {
    return params.dropout.seed != nullptr ? with_dim(element, std::true_type{})
                                          : with_dim(element, std::false_type{});
  };
  return params.dtype == DataType::kFloat16 ? with_dropout(__half{})
                                            : with_dropout(__nv_bfloat16{});
}

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

template <class Shared, class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), int64_t blocks, int column_parts,
                   cudaStream_t stream, const Arguments&... arguments) {
  static_assert(sizeof(Shared) <= 99 * 1024, "sm_86, sm_89 and sm_120 give a block 99 KB");
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  if (status != cudaSuccess) return status;
  kernel<<<dim3(blocks, column_parts), kThreads, sizeof(Shared), stream>>>(arguments...);
  return cudaGetLastError();
}

}  // namespace seqweave::kernels::sm80
