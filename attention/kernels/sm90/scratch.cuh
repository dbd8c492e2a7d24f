// The global memory through which a launch's blocks work together.
#pragma once

#include "attention/kernels/common/fragment.cuh"
#include "attention/kernels/item_order.h"
#include "attention/kernels/sm90/hopper.h"

namespace seqweave::kernels::sm90 {

/// Hands out a kernel's items in order.
struct ItemQueue {
  int* taken;        ///< Beyond the first `early_blocks`. Null if the launch counts nothing.
  int early_blocks;  ///< Each of them starts with the item of its own index.
  bool is_late;

  /// A whole warp calls these.
  __device__ __forceinline__ int first() const { return is_late ? next() : blockIdx.x; }
  __device__ __forceinline__ int next() const {
    if (taken == nullptr) return early_blocks;  // Past the last item.
    return __shfl_sync(ptx::kAllLanes, lane() == 0 ? early_blocks + atomicAdd(taken, 1) : 0, 0);
  }
};

struct Scratch {
  ItemQueue queue;   ///< If it has a counter, that and `arrivals` must start at zero.
  int* arrivals;     ///< For each consumer warp of each partial result. It follows the counter.
  float4* partials;  ///< The same, with `lane_vectors` for each lane.

  int warps;
  int lane_vectors;
};

/// What a main kernel's launch has to do, and the scratch memory that it needs.
class Work {
 public:
  Work(const AttentionParams& params, const PlanView& plan, Pass pass)
      : order(ItemOrder::of(params, plan, pass)),
        warps_(consumer_warps(pass, padded_head_dim(params), plan.owned_slots)),
        lane_vectors_(lane_vectors(padded_head_dim(params), pass, warps_ > plan.owned_slots)) {
    const int blocks_at_once = params.multiprocessors * blocks_per_sm(warps_);
    order.balance(params, pass, blocks_at_once);
    blocks = std::min<int64_t>(blocks_at_once, order.num_items);
  }

  size_t scratch_bytes() const {
    return counter_bytes() + slots() * lane_vectors_ * kLanes * sizeof(float4);
  }

  Scratch scratch(void* memory, int early_blocks) const {
    int* counters = static_cast<int*>(memory);
    // One wave of whole items has nothing to count, which spares the host the call that zeroes.
    const bool counts = order.num_items > early_blocks || order.num_partials > 0;
    return {{counts ? counters : nullptr, early_blocks, false},
            counters + 1,
            reinterpret_cast<float4*>(static_cast<char*>(memory) + counter_bytes()),
            warps_,
            lane_vectors_};
  }

  size_t counter_bytes() const { return (slots() * sizeof(int) / 128 + 1) * 128; }

  ItemOrder order;
  int blocks;

 private:
  /// A warp's partial result is out with its log-sum-exp, one gradient, or both dk and dv.
  static int lane_vectors(int dim, Pass pass, bool is_paired) {
    const int row = lesser(dim, kMaxResultColumns) / 8;
    if (pass == Pass::kForward) return row + 1;
    return pass == Pass::kQueryGradient || is_paired ? row : 2 * row;
  }

  size_t slots() const { return order.num_partials * warps_; }

  int warps_;
  int lane_vectors_;
};

/// One warp's partial results for the parts of a split item. The warp that writes the last of them
/// combines all in order, so the result does not depend on which that is.
class Partials {
 public:
  __device__ __forceinline__ Partials(const Scratch& scratch, const WorkItem& item, int warp)
      : part_(item.part),
        count_(item.num_parts),
        warps_(scratch.warps),
        part_vectors_(scratch.warps * scratch.lane_vectors * kLanes) {
    const int64_t first = int64_t{item.first_partial} * scratch.warps + warp;
    arrivals_ = scratch.arrivals + first;
    vectors_ = scratch.partials + first * scratch.lane_vectors * kLanes + lane();
  }

  __device__ __forceinline__ int count() const { return count_; }

  __device__ __forceinline__ int own_part() const { return part_; }

  __device__ __forceinline__ void write(int part, int n, float4 value) const {
    __stcg(at(part, n), value);
  }
  __device__ __forceinline__ float4 read(int part, int n) const { return __ldcg(at(part, n)); }

  template <int kColumns>
  __device__ __forceinline__ void write(int part, int first,
                                        const RegisterTile<1, kColumns>& tile) const {
#pragma unroll
    for (int n = 0; n < 2 * kColumns; ++n) write(part, first + n, tile.vector(n));
  }

  template <int kColumns>
  __device__ __forceinline__ void add(int part, int first, const float (&weight)[2],
                                      RegisterTile<1, kColumns>& sum) const {
#pragma unroll
    for (int n = 0; n < 2 * kColumns; ++n) sum.add_vector(n, read(part, first + n), weight);
  }

  /// After the writes. Returns whether it is the last of `expected` at the counter of a part.
  __device__ __forceinline__ bool arrive(int part, int expected) const {
    __threadfence();
    __syncwarp();
    const int earlier =
        __shfl_sync(ptx::kAllLanes, lane() == 0 ? atomicAdd(arrivals_ + part * warps_, 1) : 0, 0);
    __threadfence();
    return earlier == expected - 1;
  }

  /// Leaves this part's terms. For the last part to do so it returns true, and the sums. They are
  /// taken in a tree, because one warp would need long to read dozens of parts.
  template <int kColumns, class... More>
  __device__ __forceinline__ bool sum(RegisterTile<1, kColumns>& tile, More&... more) const {
    const auto for_each_tile = [&](auto visit) {
      int first = 0;
      visit(first, tile);
      (visit(first += 2 * kColumns, more), ...);
    };
    constexpr int kBranches = 4;
#pragma unroll 1
    for (int span = 1; span < count_; span *= kBranches) {
      // The sum of `span` parts lies in the place of the first. No two nodes have the same second
      // branch, so that one's counter serves.
      const int begin = part_ & -(span * kBranches);
      const int end = min(begin + span * kBranches, count_);
      if (end - begin <= span) continue;
      for_each_tile([&](int first, auto& term) { write(part_ & -span, first, term); });
      if (!arrive(begin + span, ceil_div(end - begin, span))) return false;
      for_each_tile([](int, auto& total) { total = {}; });
      for (int part = begin; part < end; part += span) {
        for_each_tile([&](int first, auto& total) { add(part, first, {1, 1}, total); });
      }
    }
    return true;
  }

 private:
  __device__ __forceinline__ float4* at(int part, int n) const {
    return vectors_ + part * part_vectors_ + n * kLanes;
  }

  int part_;
  int count_;
  int warps_;
  int part_vectors_;
  int* arrivals_;
  float4* vectors_;
};

}  // namespace seqweave::kernels::sm90
