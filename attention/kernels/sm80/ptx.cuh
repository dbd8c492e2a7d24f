// The PTX instructions that the portable kernels use.
#pragma once

#include "attention/kernels/common/ptx.cuh"

namespace seqweave::kernels::ptx {

/// threadIdx.x, read anew each time, so that what a loop derives from it holds no registers.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// Starts a copy to shared memory. If `valid` is false it writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t destination, const void* source, bool valid) {
#define SEQWEAVE_COPY(cache)                                                 \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], %3, skip; }" ::"r"(destination),  \
               "l"(source), "r"(static_cast<uint32_t>(valid)), "n"(kBytes))
  if constexpr (kBytes == 16) {
    SEQWEAVE_COPY("cg");  // Past L1, which only 16-byte copies can do.
  } else {
    SEQWEAVE_COPY("ca");
  }
#undef SEQWEAVE_COPY
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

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
