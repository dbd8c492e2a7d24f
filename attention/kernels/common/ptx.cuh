// The PTX instructions that every kernel family uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace seqweave::kernels::ptx {

constexpr uint32_t kAllLanes = 0xffffffff;

/// When the L2 cache drops the bytes of an access.
enum class Evict : uint8_t { kNormally, kFirst };

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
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

/// Rounds two floats into one register of 16-bit elements.
template <class Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t packed;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

template <class Element>
__device__ __forceinline__ float2 unpack(uint32_t packed) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(packed));
  } else {
    return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  }
}

__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Does nothing, but ptxas cannot put off computing `x` past it. Arithmetic never gives this NaN.
__device__ __forceinline__ void use(float x) {
  asm volatile("{ .reg .pred never; setp.eq.b32 never, %0, -1; @never nanosleep.u32 0; }" ::"r"(
      __float_as_uint(x)));
}

/// Its relative error, 2^-11, is that of rounding to float16.
__device__ __forceinline__ float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// threadIdx.x, read anew each time, so that what a loop derives from it holds no registers.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

}  // namespace seqweave::kernels::ptx
