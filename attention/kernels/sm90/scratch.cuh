// The global memory through which a launch's blocks work together.
#pragma once

#include "attention/kernels/common/fragment.cuh"
#include "attention/kernels/common/schedule.cuh"

namespace seqweave::kernels::sm90 {

struct Scratch {
  int* next_item;
  int* arrivals;         ///< For each owned slot of each partial result. It follows `next_item`.
  float4* partials;      ///< The same, with `lane_vectors` for each lane.
  size_t counter_bytes;  ///< Of the first two, which must start at zero.
  int partials_per_sample;
  int owned_slots;
  int lane_vectors;
};

struct ScratchShape {
  const AttentionParams& params;
  const PlanView& plan;
  int owned_slots;
  int lane_vectors;

  size_t slots() const { return size_t{1} * params.batch * plan.num_partials * owned_slots; }
  size_t counter_bytes() const { return (slots() * sizeof(int) / 128 + 1) * 128; }
  size_t bytes() const {
    return counter_bytes() + slots() * lane_vectors * kLanes * sizeof(float4);
  }

  Scratch in(void* memory) const {
    int* counters = static_cast<int*>(memory);
    return {counters,
            counters + 1,
            reinterpret_cast<float4*>(static_cast<char*>(memory) + counter_bytes()),
            counter_bytes(),
            plan.num_partials,
            owned_slots,
            lane_vectors};
  }
};

/// One warp's partial results for the parts of a split item. The warp that writes the last of them
/// combines all in order, so the result does not depend on which that is.
class Partials {
 public:
  __device__ __forceinline__ Partials(const Scratch& scratch, const Assignment& item, int slot)
      : part_(item.part),
        count_(item.num_parts),
        part_vectors_(scratch.owned_slots * scratch.lane_vectors * kLanes) {
    const int64_t first =
        (int64_t{item.sample} * scratch.partials_per_sample + item.first_partial) *
            scratch.owned_slots +
        slot;
    arrivals_ = scratch.arrivals + first;
    vectors_ = scratch.partials + first * scratch.lane_vectors * kLanes + lane();
  }

  __device__ __forceinline__ int count() const { return count_; }

  __device__ __forceinline__ void write(int n, float4 value) const { __stcg(at(part_, n), value); }
  __device__ __forceinline__ float4 read(int part, int n) const { return __ldcg(at(part, n)); }

  template <int kColumns>
  __device__ __forceinline__ void write(int first, const RegisterTile<1, kColumns>& tile) const {
#pragma unroll
    for (int n = 0; n < 2 * kColumns; ++n) write(first + n, tile.vector(n));
  }

  template <int kColumns>
  __device__ __forceinline__ void add(int part, int first, const float (&weight)[2],
                                      RegisterTile<1, kColumns>& sum) const {
#pragma unroll
    for (int n = 0; n < 2 * kColumns; ++n) sum.add_vector(n, read(part, first + n), weight);
  }

  /// After the writes. Returns whether all the other parts have been written.
  __device__ __forceinline__ bool arrive() const {
    __threadfence();
    __syncwarp();
    const int earlier = __shfl_sync(ptx::kAllLanes, lane() == 0 ? atomicAdd(arrivals_, 1) : 0, 0);
    __threadfence();
    return earlier == count_ - 1;
  }

 private:
  __device__ __forceinline__ float4* at(int part, int n) const {
    return vectors_ + part * part_vectors_ + n * kLanes;
  }

  int part_;
  int count_;
  int part_vectors_;
  int* arrivals_;
  float4* vectors_;
};

}  // namespace seqweave::kernels::sm90
