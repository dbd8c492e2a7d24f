// How a thread block walks its work item. All three passes share it.
#pragma once

#include <cstdint>

#include "attention/kernels/common/warp_step.cuh"
#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::sm80 {

using StreamedSlot = StreamedSlotOf<uint8_t>;

template <Pass kPass, class V>
class Walk {
 public:
  static constexpr Pass kThePass = kPass;
  static constexpr int kDim = V::kDim;
  static constexpr Side kSide = owned_side(kPass);
  static constexpr int kWarpSlots = tile_shape(kPass, kDim, V::kTerms != Terms::kPlain).warp_slots;
  static constexpr int kStepSlots = tile_shape(kPass, kDim, V::kTerms != Terms::kPlain).step_slots;
  static constexpr int kOwnedSlots = kWarps * kWarpSlots;
  static_assert(kOwnedSlots <= 8, "StreamedSlot has one byte for the owned slots");

  using OwnedTile = SharedTile<kOwnedSlots, kDim>;
  using StreamedTile = SharedTile<kStepSlots, kDim>;
  using Scores = RegisterTile<kWarpSlots, kStepSlots>;

  struct Shared {
    // These two are here so that nothing derived from them holds registers through the steps.
    PlanView plan;
    WorkItem item;
    OwnedSlots<kSide, kOwnedSlots> owned;
    int kept_by_warp[kWarps];
    StreamedSlot gathered[kThreads];
  };

  /// Finds this block's item and the slots it owns.
  __device__ __forceinline__ Walk(const AttentionParams& params, const ItemOrder& order,
                                  Shared& shared)
      : params_(params), plan_(shared.plan), shared_(shared), item_(shared.item) {
    const WorkItem item = order.assignment(blockIdx.x);
    if (threadIdx.x == 0) {
      shared.plan = order.plan;
      shared.item = item;
    }
    if (threadIdx.x < kOwnedSlots)
      shared.owned.describe(params.mask, order.plan, item, threadIdx.x);
    __syncthreads();
  }

  /// The owned tokens' head: a query head or a KV head.
  __device__ __forceinline__ int head() const { return item_.head; }

  /// Where a query head's values start in a [batch, heads, queries] array.
  __device__ __forceinline__ int64_t row_offset(int query_head) const {
    return params_.first_row(item_.sample, query_head);
  }

  __device__ __forceinline__ void load_owned(OwnedTile& tile, const TensorView& tensor) const {
#pragma unroll
    for (int index = 0; index < kOwnedSlots; ++index) {
      Slot slot = shared_.owned.slots[index];
      slot.rows = shared_.owned.unpadded_rows[index];
      tile.load(index, slot, tensor.head(item_.sample, head()), tensor.token_stride, tensor.width);
    }
  }

  /// Every pass streams the same slots of two tensors.
  __device__ __forceinline__ void load_streamed(const StreamedSlot* step, int head,
                                                StreamedTile& tile_a, const TensorView& a,
                                                StreamedTile& tile_b, const TensorView& b) const {
    // Read first: the compiler would read the item and the slots again after each copy.
    const uint32_t thread = ptx::fresh_thread_index();
    const uint16_t* head_a = a.head(item_.sample, head);
    const uint16_t* head_b = b.head(item_.sample, head);
    Slot slots[kStepSlots];
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) slots[n] = step[n].slot();
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) {
      tile_a.load(n, slots[n], head_a, a.token_stride, a.width, thread);
      tile_b.load(n, slots[n], head_b, b.token_stride, b.width, thread);
    }
  }

  /// Runs `load(step, stage, query_head)` one step ahead of `compute(step, stage, query_head)`,
  /// over two stages of shared memory. A warp skips the steps of which it sees nothing.
  template <class Load, class Compute>
  __device__ __forceinline__ void run(Load load, Compute compute) {
    const auto heads = [&] { return params_.heads.query_heads(kSide, head()); };
    for (int nth = 0; nth < (kSide == Side::kQueries ? 1 : heads().size()); ++nth) {
      const auto query_head = [&] { return heads().begin + nth; };
      for (int first = 0; first < list_length(nth); first += kThreads) {
        const int steps = gather(nth, first);
        if (steps > 0) load(shared_.gathered, 0, query_head());
#pragma unroll 1
        for (int n = 0; n < steps; ++n) {
          const StreamedSlot* step = shared_.gathered + n * kStepSlots;
          ptx::wait_for_copies();
          __syncthreads();
          if (n + 1 < steps) load(step + kStepSlots, (n + 1) % 2, query_head());
          if (warp_sees(step)) compute(step, n % 2, query_head());
        }
      }
    }
    // With an empty list nothing has waited for the owned tiles.
    ptx::wait_for_copies();
  }

  __device__ __forceinline__ auto warp_part(const StreamedSlot* step, int query_head) const {
    uint32_t unmasked = warp_bits();
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) unmasked &= step[n].fully_seen_by;
    return warp_step<V, kWarpSlots, kStepSlots>(params_, item_.sample, shared_.owned,
                                                warp() * kWarpSlots, step, unmasked != warp_bits(),
                                                [query_head](int) { return query_head; });
  }

  /// The token of one of this lane's rows, or -1 if the row is not held or is padding.
  __device__ __forceinline__ int owned_token(int m, int half) const {
    return shared_.owned.token(warp() * kWarpSlots + m, half);
  }

  /// Writes a gradient for the owned tokens, from column `first_column` on.
  template <int kColumns>
  __device__ __forceinline__ void store_owned(const RegisterTile<kWarpSlots, kColumns>& result,
                                              const TensorView& tensor,
                                              int first_column = 0) const {
#pragma unroll
    for (int m = 0; m < kWarpSlots; ++m) {
      store_gradient<Element>(result.at[m], tensor, item_.sample, head(), own_slot(m),
                              first_column);
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void store_output(RegisterTile<kWarpSlots, kColumns>& out,
                                               const LogSumExp<kWarpSlots>& lse) const {
    float* lse_of_head = params_.lse + row_offset(head());
    if (params_.out.sums == nullptr) shared_.owned.store(lse, warp() * kWarpSlots, lse_of_head);
#pragma unroll
    for (int m = 0; m < kWarpSlots; ++m) {
      if (params_.out.sums == nullptr) {
        store_slot<Element>(out.at[m], params_.out, item_.sample, head(), own_slot(m));
      } else {
        SlotSums(params_.out, item_.sample, head(), own_slot(m))
            .template merge<kColumns>(out.at[m], lse.at[m], lse_of_head);
      }
    }
  }

 private:
  using Element = typename V::Element;

  __device__ __forceinline__ Slot own_slot(int m) const {
    return shared_.owned.slots[warp() * kWarpSlots + m];
  }

  __device__ __forceinline__ static uint32_t warp_bits() {
    return ((1U << kWarpSlots) - 1) << warp() * kWarpSlots;
  }

  __device__ __forceinline__ static bool warp_sees(const StreamedSlot* step) {
    uint32_t seen = 0;
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) seen |= step[n].seen_by;
    return (seen & warp_bits()) != 0;
  }

  __device__ __forceinline__ int list_length(int nth) const {
    return shared_.owned.list_length(params_.mask, plan_, item_.first_list + nth);
  }

  /// Each thread looks at one entry of the item's n-th list from `first` on. Those that some owned
  /// slot sees are packed into dense steps, so padding and other documents cost no product. Returns
  /// the steps.
  __device__ __forceinline__ int gather(int nth, int first) {
    const int thread = ptx::fresh_thread_index();
    const int lane = thread % kLanes;
    const int warp = thread / kLanes;
    const int n = first + thread;
    StreamedSlot slot{};
    if (n < list_length(nth)) {
      const ListEntry entry =
          shared_.owned.list_entry(params_.mask, plan_, item_.first_list + nth, n);
      slot = shared_.owned.template classify<uint8_t>(params_.mask, item_.sample, entry);
    }
    const uint32_t kept_lanes = __ballot_sync(ptx::kAllLanes, slot.seen_by != 0);
    if (lane == 0) shared_.kept_by_warp[warp] = __popc(kept_lanes);
    __syncthreads();  // Also: every warp has left the previous steps.
    int place = __popc(kept_lanes & ((1U << lane) - 1));
    int kept = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (w == warp) place += kept;
      kept += shared_.kept_by_warp[w];
    }
    if (slot.seen_by != 0) shared_.gathered[place] = slot;
    if (thread >= kept) shared_.gathered[thread] = StreamedSlot{};
    __syncthreads();
    return ceil_div(kept, kStepSlots);
  }

  const AttentionParams& params_;
  const PlanView& plan_;
  Shared& shared_;
  const WorkItem& item_;
};

}  // namespace seqweave::kernels::sm80
