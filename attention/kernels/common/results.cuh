// How a warp's fragments reach a result in global memory.
#pragma once

#include "attention/kernels/common/sums.cuh"

namespace seqweave::kernels {

/// Four neighbouring lanes each have one word of four vectors. Afterwards each has one vector.
__device__ __forceinline__ uint4 gather_vector(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (lane() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t received =
          __shfl_xor_sync(ptx::kAllLanes, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? received : words[low];
      words[low + bit] = is_upper ? words[low + bit] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

/// Rounds a row of fragments, and writes it to a slot from `first_column` on.
template <class Element, ptx::Evict kEvict = ptx::Evict::kNormally, int kColumns>
__device__ __forceinline__ void store_slot(const Fragment (&result)[kColumns],
                                           const TensorView& tensor, int sample, int head,
                                           Slot slot, int first_column = 0) {
  const int column = first_column + lane() % 4 * kVectorElements;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Fragment::row(half);
    const int width = (slot.rows >> row & 1) != 0 ? tensor.width - column : 0;
    uint16_t* first =
        tensor.head(sample, head) + int64_t{slot.token + row} * tensor.token_stride + column;
#pragma unroll
    for (int n = 0; n < kColumns; n += 2) {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float* pair = result[n + word / 2].x + word % 2 * 4 + half * 2;
        words[word] = ptx::pack<Element>(pair[0], pair[1]);
      }
      const uint4 vector = gather_vector(words);
      if (16 * n >= width) continue;
      auto* place = reinterpret_cast<uint4*>(first + 16 * n);
      if constexpr (kEvict == ptx::Evict::kFirst) {
        __stcs(place, vector);
      } else {
        *place = vector;
      }
    }
  }
}

/// The same, unless the gradient is a float32 sum that the fragments must join.
template <class Element, ptx::Evict kEvict = ptx::Evict::kNormally, int kColumns>
__device__ __forceinline__ void store_gradient(const Fragment (&result)[kColumns],
                                               const TensorView& tensor, int sample, int head,
                                               Slot slot, int first_column = 0) {
  if (tensor.sums == nullptr) {
    return store_slot<Element, kEvict>(result, tensor, sample, head, slot, first_column);
  }
  SlotSums(tensor, sample, head, slot, first_column).add<kColumns>(result);
}

}  // namespace seqweave::kernels
