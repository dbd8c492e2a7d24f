// For kernels that stream rows of numbers, and compute in float32.
#pragma once

#include "attention/kernels/common/fragment.cuh"

namespace seqweave::kernels {

/// What a thread reads and writes at once. Places count such vectors.
struct Vector {
  template <class Number>
  struct alignas(16) Stored {
    Number at[kVectorElements];
  };

  template <class Visit>
  __device__ static Vector of(Visit value) {
    Vector vector;
#pragma unroll
    for (int n = 0; n < kVectorElements; ++n) vector.at[n] = value(n);
    return vector;
  }

  template <class Number>
  __device__ static Vector read(const void* array, int64_t place) {
    const Stored<Number> stored = static_cast<const Stored<Number>*>(array)[place];
    return of([&](int n) { return static_cast<float>(stored.at[n]); });
  }

  template <class Number>
  __device__ void write(void* array, int64_t place) const {
    Stored<Number> stored;
#pragma unroll
    for (int n = 0; n < kVectorElements; ++n) stored.at[n] = static_cast<Number>(at[n]);
    static_cast<Stored<Number>*>(array)[place] = stored;
  }

  __device__ float operator[](int n) const { return at[n]; }

  __device__ float total() const {
    float sum = 0;
#pragma unroll
    for (const float value : at) sum += value;
    return sum;
  }

  float at[kVectorElements];
};

/// Combines the values of a block's threads, in a fixed order. `neutral` changes no other.
template <class Combine>
__device__ float over_block(float value, float neutral, Combine combine) {
  __shared__ float of_warps[kLanes];
  const auto over_warp = [&](float own) {
    for (int distance = 1; distance < kLanes; distance *= 2) {
      own = combine(own, __shfl_xor_sync(ptx::kAllLanes, own, distance));
    }
    return own;
  };
  value = over_warp(value);
  __syncthreads();  // All have read the result before.
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  return over_warp(lane() < blockDim.x / kLanes ? of_warps[lane()] : neutral);
}

__device__ inline float sum_over_block(float value) {
  return over_block(value, 0, [](float a, float b) { return a + b; });
}

}  // namespace seqweave::kernels
