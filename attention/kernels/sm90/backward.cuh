// The passes of backward, and what they keep in memory for each slot of queries.
#pragma once

#include "attention/kernels/sm90/folded_statistics.cuh"
#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {

/// 16 rows and 64 columns of dq as a warp holds them, so that it is one run of memory.
struct GradientPanel {
  static constexpr int kFragments = 4;
  float4 at[2 * kFragments][kLanes];
};

/// In an order that gives a lane of the key pass its four columns in one load.
struct alignas(128) SlotStatistics {
  float scaled_lse[kSlotTokens];
  float out_dot_grad[kSlotTokens];

  __device__ static int place(int token) { return token % 8 / 2 * 4 + token / 8 * 2 + token % 2; }

  /// Those of a lane's two rows.
  __device__ __forceinline__ void of_rows(RowStatistics (&rows)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = place(Fragment::row(half));
      rows[half] = {scaled_lse[at], out_dot_grad[at]};
    }
  }
};

/// The statistics of the queries in a step's columns. If there are registers to spare, the
/// log-sum-exps are read at once, while the scores are still being computed.
template <int kSlots, bool kReadsAhead>
class ColumnStatistics {
 public:
  __device__ __forceinline__ explicit ColumnStatistics(const SlotStatistics* slots)
      : slots_(slots) {
    if constexpr (kReadsAhead) {
#pragma unroll
      for (int n = 0; n < kSlots; ++n) lse_[n] = own_columns(slots[n].scaled_lse);
    }
  }

  __device__ __forceinline__ RowStatistics operator()(int, int n, int i) const {
    const auto pick = [i](float4 x) {
      return i < 4 ? (i % 2 == 0 ? x.x : x.y) : (i % 2 == 0 ? x.z : x.w);
    };
    return {pick(kReadsAhead ? lse_[n] : own_columns(slots_[n].scaled_lse)),
            pick(own_columns(slots_[n].out_dot_grad))};
  }

 private:
  __device__ __forceinline__ static float4 own_columns(const float* values) {
    return reinterpret_cast<const float4*>(values)[lane() % 4];
  }

  const SlotStatistics* slots_;
  float4 lse_[kSlots];
};

/// Both arrays are indexed by `StreamedSlot::number`.
struct QueryWorkspace {
  void* statistics;  ///< `FoldedStatistics` if they are folded, and otherwise `SlotStatistics`.
  GradientPanel* grad_q;  ///< A panel for each 64 columns. Null if dq has a pass of its own.
  int panels_per_slot;
  int slots_per_head;
  bool is_folded;

  template <class Statistics>
  __device__ __forceinline__ Statistics& statistics_of(int number) const {
    return static_cast<Statistics*>(statistics)[number];
  }
};

struct BackwardCall {
  AttentionParams params;
  GradientParams grads;
  QueryWorkspace workspace;
};

/// These two start loading the statistics of an item's or a step's queries. A warp calls them.
template <int kSlots, class Item>
__device__ __forceinline__ void load_owned_statistics(SlotStatistics (&slots)[kSlots],
                                                      const BackwardCall& call,
                                                      ptx::Barrier& barrier, const Item& item) {
  if (lane() >= kSlots) return;
  const int first =
      (item.sample * call.params.heads.count + item.head) * call.workspace.slots_per_head;
  const int number = item.owned.numbers[lane()];
  ptx::load_bytes(slots + lane(),
                  &call.workspace.statistics_of<SlotStatistics>(number < 0 ? -1 : first + number),
                  sizeof(SlotStatistics), barrier);
}

template <class Statistics, class Step>
__device__ __forceinline__ void load_streamed_statistics(Statistics* slots,
                                                         const BackwardCall& call,
                                                         ptx::Barrier& barrier, const Step& step) {
  if (lane() >= int{sizeof step.slots / sizeof step.slots[0]}) return;
  ptx::load_bytes(slots + lane(),
                  &call.workspace.statistics_of<Statistics>(step.slots[lane()].number),
                  sizeof(Statistics), barrier);
}

cudaError_t query_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                           const Streams& streams);
/// If the workspace has a dq, it adds to that too.
cudaError_t key_value_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                               const Streams& streams);
/// These stand in for the two above where `form_of` says so.
cudaError_t serial_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                            const Streams& streams);
cudaError_t paired_gradient(Pass pass, const BackwardCall& call, const PlanView& plan,
                            void* scratch, const Streams& streams);

}  // namespace seqweave::kernels::sm90
