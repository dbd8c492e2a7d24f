// The PTX instructions that the portable kernels use.
#pragma once

#include "attention/kernels/common/ptx.cuh"

namespace seqweave::kernels::ptx {

/// c[16 x 8] += a[16 x 16] * b[16 x 8]
template <class Element>
__device__ __forceinline__ void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SEQWEAVE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    SEQWEAVE_MMA("f16");
  } else {
    SEQWEAVE_MMA("bf16");
  }
#undef SEQWEAVE_MMA
}

}  // namespace seqweave::kernels::ptx
