// Hopper's barriers and bulk copies. wgmma.cuh has its matrix products.
#pragma once

#include <cuda.h>

#include "attention/kernels/common/ptx.cuh"

namespace seqweave::kernels::ptx {

/// An mbarrier in shared memory.
struct alignas(8) Barrier {
  uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Arrives, and makes the phase wait for so many bytes of bulk copies too.
  __device__ __forceinline__ void arrive_and_expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  /// Waits for the end of a phase. A new barrier counts as having ended one of odd parity.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

/// Between ordinary stores to shared memory and a read of it by wgmma or a bulk copy.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Starts a TMA copy of one box. What lies outside the tensor arrives as zeros.
template <Evict kEvict>
__device__ __forceinline__ void load_box(uint32_t destination, const CUtensorMap* map,
                                         Barrier& barrier, int column, int token, int head,
                                         int sample) {
  if constexpr (kEvict == Evict::kNormally) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
        "l"(map), "r"(shared_address(&barrier)), "r"(column), "r"(token), "r"(head), "r"(sample)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], policy; }" ::"r"(destination),
        "l"(map), "r"(shared_address(&barrier)), "r"(column), "r"(token), "r"(head), "r"(sample)
        : "memory");
  }
}

__device__ __forceinline__ void load_bytes(void* destination, const void* source, int bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

/// Starts adding floats in shared memory to those in global memory, each atomically.
__device__ __forceinline__ void add_bytes(void* sum, const void* term, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      " cp.async.bulk.commit_group;" ::"l"(sum),
      "r"(shared_address(term)), "r"(bytes)
      : "memory");
}

/// Waits until this thread's additions have read their terms.
__device__ __forceinline__ void wait_for_terms() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

}  // namespace seqweave::kernels::ptx
