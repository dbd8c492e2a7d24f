// How a thread block walks its work item. All three passes share it.
#pragma once

#include <cstdint>

#include "attention/kernels/common/owned_slots.cuh"
#include "attention/kernels/dropout.h"
#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::sm80 {

using StreamedSlot = StreamedSlotOf<uint8_t>;

template <Pass kPass, int kDim>
class Walk {
 public:
  static constexpr Side kSide = owned_side(kPass);
  static constexpr int kWarpSlots = tile_shape(kPass, kDim).warp_slots;
  static constexpr int kStepSlots = tile_shape(kPass, kDim).step_slots;
  static constexpr int kOwnedSlots = kWarps * kWarpSlots;
  static_assert(kOwnedSlots <= 8, "StreamedSlot has one byte for the owned slots");

  using OwnedTile = SharedTile<kOwnedSlots, kDim>;
  using StreamedTile = SharedTile<kStepSlots, kDim>;
  using Scores = RegisterTile<kWarpSlots, kStepSlots>;

  struct Shared {
    OwnedSlots<kSide, kOwnedSlots> owned;
    int kept_by_warp[kWarps];
    StreamedSlot gathered[kThreads];
  };

  /// Finds this block's item and the slots it owns.
  __device__ __forceinline__ Walk(const AttentionParams& params, const Schedule& schedule,
                                  Shared& shared)
      : params_(params),
        plan_(schedule.plan),
        shared_(shared),
        item_(schedule.assignment(blockIdx.x)) {
    if (threadIdx.x < kOwnedSlots) shared.owned.describe(params.mask, plan_, item_, threadIdx.x);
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
      tile.load(index, slot, tensor.head(item_.sample, head()), tensor.token_stride,
                params_.head_dim);
    }
  }

  /// Every pass streams the same slots of two tensors.
  __device__ __forceinline__ void load_streamed(const StreamedSlot* step, int head,
                                                StreamedTile& tile_a, const TensorView& a,
                                                StreamedTile& tile_b, const TensorView& b) const {
    // Read first: the compiler would read a slot again after each copy.
    Slot slots[kStepSlots];
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) slots[n] = step[n].slot();
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) {
      tile_a.load(n, slots[n], a.head(item_.sample, head), a.token_stride, params_.head_dim);
      tile_b.load(n, slots[n], b.head(item_.sample, head), b.token_stride, params_.head_dim);
    }
  }

  /// Runs `load(step, stage, query_head)` one step ahead of `compute(step, stage, query_head)`,
  /// over two stages of shared memory. A warp skips the steps of which it sees nothing.
  template <class Load, class Compute>
  __device__ __forceinline__ void run(Load load, Compute compute) {
    const Interval heads = params_.heads.query_heads(kSide, head());
    for (int query_head = heads.begin; query_head < heads.end; ++query_head) {
      const int list = item_.first_list + query_head - heads.begin;
      const int length = shared_.owned.list_length(params_.mask, plan_, list);
      for (int first = 0; first < length; first += kThreads) {
        const int steps = gather(list, first, length);
        if (steps > 0) load(shared_.gathered, 0, query_head);
#pragma unroll 1
        for (int n = 0; n < steps; ++n) {
          const StreamedSlot* step = shared_.gathered + n * kStepSlots;
          ptx::wait_for_copies();
          __syncthreads();
          if (n + 1 < steps) load(step + kStepSlots, (n + 1) % 2, query_head);
          if (warp_sees(step)) compute(step, n % 2, query_head);
        }
      }
    }
    // The owned tiles are reused for staging, and with an empty list nothing has waited for them.
    ptx::wait_for_copies();
    __syncthreads();
  }

  /// Overwrites the scores that the mask hides with -inf.
  __device__ __forceinline__ void mask(Scores& scores, const StreamedSlot* step) const {
    uint32_t unmasked = warp_bits();
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) unmasked &= step[n].fully_seen_by;
    if (unmasked == warp_bits()) return;
    shared_.owned.hide(scores, params_.mask, item_.sample, warp() * kWarpSlots, step);
  }

  /// One bit for each of a lane's scores, set where dropout keeps the weight.
  struct Kept {
    uint64_t bits;
    static_assert(kWarpSlots * kStepSlots * Fragment::kSize <= 64);

    __device__ static constexpr int bit(int m, int n, int i) {
      return (n * kWarpSlots + m) * Fragment::kSize + i;
    }
    __device__ __forceinline__ bool operator()(int m, int n, int i) const {
      return (bits >> bit(m, n, i) & 1) != 0;
    }
  };

  __device__ __forceinline__ Kept draw_dropout(const StreamedSlot* step, int query_head) const {
    const auto seed = static_cast<uint64_t>(*params_.dropout.seed);
    const auto stream = [&](Side side) {
      return dropout::stream<uint32_t>(side, seed, seed >> 32,
                                       params_.dropout.first_sample + item_.sample,
                                       params_.heads.first + query_head);
    };
    const uint32_t row_stream = stream(kSide);
    const uint32_t column_stream = stream(other(kSide));
    Kept kept{0};
    // Not unrolled: the registers are full, and this way the draws hold few of them.
#pragma unroll 1
    for (int n = 0; n < kStepSlots; ++n) {
      uint32_t bits = 0;
#pragma unroll
      for (int m = 0; m < kWarpSlots; ++m) {
#pragma unroll
        for (int i = 0; i < Fragment::kSize; ++i) {
          const uint32_t draw = dropout::draw(
              dropout::token_key<uint32_t>(row_stream, owned_position(m, Fragment::half(i))),
              dropout::token_key<uint32_t>(column_stream, step[n].position + Fragment::column(i)));
          bits |= static_cast<uint32_t>(draw >= params_.dropout.threshold) << Kept::bit(m, 0, i);
        }
      }
      kept.bits |= uint64_t{bits} << Kept::bit(0, n, 0);
    }
    return kept;
  }

  /// The token of one of this lane's rows, or -1 if the row is not held or is padding.
  __device__ __forceinline__ int owned_token(int m, int half) const {
    return shared_.owned.token(warp() * kWarpSlots + m, half);
  }

  /// Writes a result for the owned tokens, from column `first_column` on.
  template <class Element, int kColumns>
  __device__ __forceinline__ void store_owned(RegisterTile<kWarpSlots, kColumns>& result,
                                              OwnedTile& staging, const TensorView& tensor,
                                              int first_column = 0) const {
#pragma unroll
    for (int m = 0; m < kWarpSlots; ++m) {
      const int index = warp() * kWarpSlots + m;
      store_slot<Element, kColumns>(result.at[m], staging.vectors + index * kSlotTokens,
                                    shared_.owned.slots[index],
                                    tensor.head(item_.sample, head()) + first_column,
                                    tensor.token_stride, params_.head_dim - first_column);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t warp_bits() {
    return ((1U << kWarpSlots) - 1) << warp() * kWarpSlots;
  }

  __device__ __forceinline__ static bool warp_sees(const StreamedSlot* step) {
    uint32_t seen = 0;
#pragma unroll
    for (int n = 0; n < kStepSlots; ++n) seen |= step[n].seen_by;
    return (seen & warp_bits()) != 0;
  }

  __device__ __forceinline__ int owned_position(int m, int half) const {
    return shared_.owned.slots[warp() * kWarpSlots + m].position + Fragment::row(half);
  }

  /// Each thread looks at one entry of the list from `first` on. Those that some owned slot sees
  /// are packed into dense steps, so padding and other documents cost no product. Returns the
  /// steps.
  __device__ __forceinline__ int gather(int list, int first, int length) {
    const int n = first + threadIdx.x;
    StreamedSlot slot{};
    if (n < length) {
      const ListEntry entry = shared_.owned.list_entry(params_.mask, plan_, list, n);
      slot = shared_.owned.template classify<uint8_t>(params_.mask, item_.sample, entry);
    }
    const uint32_t kept_lanes = __ballot_sync(ptx::kAllLanes, slot.seen_by != 0);
    if (lane() == 0) shared_.kept_by_warp[warp()] = __popc(kept_lanes);
    __syncthreads();  // Also: every warp has left the previous steps.
    int place = __popc(kept_lanes & ((1U << lane()) - 1));
    int kept = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (w == warp()) place += kept;
      kept += shared_.kept_by_warp[w];
    }
    if (slot.seen_by != 0) shared_.gathered[place] = slot;
    if (threadIdx.x >= kept) shared_.gathered[threadIdx.x] = StreamedSlot{};
    __syncthreads();
    return ceil_div(kept, kStepSlots);
  }

  const AttentionParams& params_;
  const PlanView& plan_;
  Shared& shared_;
  Assignment item_;
};

}  // namespace seqweave::kernels::sm80
