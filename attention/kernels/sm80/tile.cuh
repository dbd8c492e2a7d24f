// Tiles in shared memory and in registers, and the two matrix products between them.
#pragma once

#include <cstdint>

#include "attention/kernels/sm80/portable.h"
#include "attention/kernels/sm80/ptx.cuh"

namespace seqweave::kernels::sm80 {

constexpr int kLanes = 32;
constexpr int kThreads = kWarps * kLanes;
constexpr float kLog2E = 1.4426950408889634F;

__device__ __forceinline__ int lane() {
  return threadIdx.x % kLanes;
}

__device__ __forceinline__ int warp() {
  return threadIdx.x / kLanes;
}

/// A 16 x 16 block of accumulators, spread over a warp. A lane holds four columns of two rows.
struct Fragment {
  static constexpr int kSize = 8;
  float x[kSize];

  /// Which of the lane's two rows element `i` lies in.
  __device__ static constexpr int half(int i) { return i >> 1 & 1; }
  __device__ static int row(int half) { return half * 8 + lane() / 4; }
  __device__ static int column(int i) { return (i >> 2) * 8 + lane() % 4 * 2 + (i & 1); }
};

/// A warp's matrix of kRows x kColumns fragments.
template <int kRows, int kColumns>
struct RegisterTile {
  Fragment at[kRows][kColumns] = {};

  /// Calls `visit(value, m, n, i)` for element i of each fragment (m, n).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
#pragma unroll
        for (int i = 0; i < Fragment::kSize; ++i) visit(at[m][n].x[i], m, n, i);
      }
    }
  }
};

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
                                       int head_dim) {
    constexpr int kRowsAtOnce = kThreads / kRowVectors;
    const int column = threadIdx.x % kRowVectors;
    const auto* source = reinterpret_cast<const char*>(head + column * kVectorElements);
    const int byte_stride = token_stride * 2;
    const uint32_t rows = column * kVectorElements < head_dim ? slot.rows : 0;
#pragma unroll
    for (int first = 0; first < kSlotTokens; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowVectors;
      ptx::copy_async<16>(ptx::shared_address(&vector(row, column)) + index * kSlotBytes,
                          source + int64_t{slot.token + row} * byte_stride, rows >> row & 1);
    }
  }

  /// A lane's ldmatrix address for the first 16 columns of a slot, to be passed to `advance`.
  /// Row-major order visits the four 8 x 8 matrices along rows first.
  template <bool kRowMajor>
  __device__ __forceinline__ uint32_t lane_address(int slot) {
    const int row = kRowMajor ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    const int column = kRowMajor ? lane() / 8 % 2 : lane() / 16;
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

/// A register tile rounded to 16 bits: the left operand of `add_weighted`.
template <class Element, int kRows, int kColumns>
struct Weights {
  uint32_t at[kRows][kColumns][4];

  __device__ __forceinline__ explicit Weights(RegisterTile<kRows, kColumns>& tile) {
    tile.for_each([&](float& value, int m, int n, int i) {
      if (i % 2 == 1) at[m][n][i / 2] = ptx::pack<Element>(tile.at[m][n].x[i - 1], value);
    });
  }
};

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

/// Writes a warp's result to the first `width` columns at `head`. It passes through the warp's own
/// rows of `staging`, so that global stores are whole vectors.
template <class Element, int kRows, int kColumns, int kDim>
__device__ __forceinline__ void store(RegisterTile<kRows, kColumns>& result,
                                      SharedTile<kWarps * kRows, kDim>& staging, const Slot* owned,
                                      uint16_t* head, int token_stride, int width) {
  const int first_slot = warp() * kRows;
  result.for_each([&](float& value, int m, int n, int i) {
    if (i % 2 == 0) return;
    const int row = (first_slot + m) * kSlotTokens + Fragment::row(Fragment::half(i));
    auto* pairs = reinterpret_cast<uint32_t*>(&staging.vector(row, 2 * n + i / 4));
    pairs[lane() % 4] = ptx::pack<Element>(result.at[m][n].x[i - 1], value);
  });
  __syncwarp();
  constexpr int kVectors = kColumns * 2;
  const int column = lane() % kVectors;
  if (column * kVectorElements >= width) return;
#pragma unroll
  for (int m = 0; m < kRows; ++m) {
    const Slot slot = owned[first_slot + m];
#pragma unroll
    for (int first = 0; first < kSlotTokens; first += kLanes / kVectors) {
      const int row = first + lane() / kVectors;
      if ((slot.rows >> row & 1) == 0) continue;
      reinterpret_cast<uint4*>(head + int64_t{slot.token + row} * token_stride)[column] =
          staging.vector((first_slot + m) * kSlotTokens + row, column);
    }
  }
}

}  // namespace seqweave::kernels::sm80
