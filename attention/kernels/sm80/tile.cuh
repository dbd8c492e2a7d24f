// Tiles in shared memory, and the two matrix products that read them.
#pragma once

#include <cstdint>

#include "attention/kernels/common/fragment.cuh"
#include "attention/kernels/sm80/portable.h"
#include "attention/kernels/sm80/ptx.cuh"

namespace seqweave::kernels::sm80 {

constexpr int kThreads = kWarps * kLanes;

/// kSlots slots of one head. The 16-byte vectors of a row are permuted by the row's index, so that
/// the eight rows of an ldmatrix lie in different banks.
template <int kSlots, int kDim>
struct alignas(128) SharedTile {
  static constexpr int kRowVectors = kDim / kVectorElements;
  static constexpr int kRowBytes = kDim * 2;
  static constexpr int kSlotBytes = kSlotTokens * kRowBytes;

  uint4 vectors[kSlots * kSlotTokens][kRowVectors];

  __device__ __forceinline__ uint4& vector(int row, int column) {
    return vectors[row][column ^ (row & 7)];
  }

  /// Starts copying a slot in. What the slot does not hold becomes zero, whatever memory has there.
  __device__ __forceinline__ void load(int index, Slot slot, const uint16_t* head, int token_stride,
                                       int head_dim, uint32_t thread = threadIdx.x) {
    constexpr int kRowsAtOnce = kThreads / kRowVectors;
    const int column = thread % kRowVectors;
    const auto* source = reinterpret_cast<const char*>(head + column * kVectorElements);
    const int byte_stride = token_stride * 2;
    const uint32_t rows = column * kVectorElements < head_dim ? slot.rows : 0;
#pragma unroll
    for (int first = 0; first < kSlotTokens; first += kRowsAtOnce) {
      const int row = first + thread / kRowVectors;
      ptx::copy_async<16>(ptx::shared_address(&vector(row, column)) + index * kSlotBytes,
                          source + int64_t{slot.token + row} * byte_stride, rows >> row & 1);
    }
  }

  /// A lane's ldmatrix address for the first 16 columns of a slot, to be passed to `advance`.
  /// Row-major order visits the four 8 x 8 matrices along rows first.
  template <bool kRowMajor>
  __device__ __forceinline__ uint32_t lane_address(int slot) {
    const uint32_t lane = ptx::fresh_thread_index() % kLanes;
    const int row = kRowMajor ? lane % 8 + lane / 16 * 8 : lane % 16;
    const int column = kRowMajor ? lane / 8 % 2 : lane / 16;
    return ptx::shared_address(&vector(row, column)) + slot * kSlotBytes;
  }

  /// Moves such an address on by whole slots and by groups of 16 columns.
  __device__ __forceinline__ static uint32_t advance(uint32_t address, int slots, int groups) {
    return (address ^ (groups % 4 * 32)) + groups / 4 * 128 + slots * kSlotBytes;
  }
};

template <class Element>
__device__ __forceinline__ void multiply_add(Fragment& c, const uint32_t (&a)[4],
                                             const uint32_t (&b)[4]) {
  ptx::mma<Element>(c.x, a, b[0], b[1]);
  ptx::mma<Element>(c.x + 4, a, b[2], b[3]);
}

/// c += (this warp's slots of `owned`) * transpose(`streamed`)
template <class Element, int kRows, int kColumns, int kDim>
__device__ __forceinline__ void add_scores(RegisterTile<kRows, kColumns>& c,
                                           SharedTile<kWarps * kRows, kDim>& owned,
                                           SharedTile<kColumns, kDim>& streamed) {
  const uint32_t a_address = owned.template lane_address<false>(warp() * kRows);
  const uint32_t b_address = streamed.template lane_address<true>(0);
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    uint32_t a[kRows][4];
#pragma unroll
    for (int m = 0; m < kRows; ++m) ptx::load_matrices(a[m], owned.advance(a_address, m, k));
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      uint32_t b[4];
      ptx::load_matrices(b, streamed.advance(b_address, n, k));
#pragma unroll
      for (int m = 0; m < kRows; ++m) multiply_add<Element>(c.at[m][n], a[m], b);
    }
  }
}

/// c += weights * (the columns of `streamed` from `first_column`, a multiple of 64)
template <class Element, int kRows, int kColumns, int kDepth, int kDim>
__device__ __forceinline__ void add_weighted(RegisterTile<kRows, kColumns>& c,
                                             const Weights<Element, kRows, kDepth>& weights,
                                             SharedTile<kDepth, kDim>& streamed,
                                             int first_column = 0) {
  const uint32_t address = streamed.template lane_address<false>(0) + first_column * 2;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      uint32_t b[4];
      ptx::load_matrices_transposed(b, streamed.advance(address, k, n));
#pragma unroll
      for (int m = 0; m < kRows; ++m) multiply_add<Element>(c.at[m][n], weights.at[m][k], b);
    }
  }
}

}  // namespace seqweave::kernels::sm80
