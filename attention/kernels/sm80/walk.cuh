// How a thread block walks its work item. All three passes share it, and with it the mask.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/kernels/dropout.h"
#include "attention/kernels/sm80/tile.cuh"

namespace seqweave::kernels::sm80 {

/// A streamed slot, and what the owned slots see of it.
struct StreamedSlot {
  int token;
  int position;
  uint16_t rows;
  uint8_t seen_by;        ///< A bit for each owned slot that may see a part of it.
  uint8_t fully_seen_by;  ///< A bit for each that needs no mask.

  __device__ __forceinline__ Slot slot() const { return {token, position, rows}; }
};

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
    Slot owned[kOwnedSlots];
    uint32_t unpadded_rows[kOwnedSlots];
    Interval any_row_reach[kOwnedSlots];
    Interval every_row_reach[kOwnedSlots];
    int kept_by_warp[kWarps];
    StreamedSlot gathered[kThreads];
  };

  /// Items per sample.
  __host__ __device__ static int num_items(const AttentionParams& params, const PlanView& plan) {
    if (plan.items != nullptr) return plan.num_items;
    const int slots = params.mask.tokens(kSide).num_slots({0, kMaxSequenceLength});
    return ceil_div(slots, kOwnedSlots) * params.heads.count_on(kSide);
  }

  /// Finds this block's item and the slots it owns.
  __device__ __forceinline__ Walk(const AttentionParams& params, const PlanView& plan,
                                  Shared& shared)
      : params_(params), plan_(plan), shared_(shared) {
    const int items = gridDim.x / params.batch;
    const int index = blockIdx.x % items;
    sample_ = blockIdx.x / items;
    if (plan.items != nullptr) {
      item_ = plan.items[index];
    } else {
      // Longest first: under a causal mask that is the last queries and the first keys.
      const int per_head = items / params.heads.count_on(kSide);
      const int nth = kSide == Side::kQueries ? per_head - 1 - index % per_head : index % per_head;
      item_ = {index / per_head, nth * kOwnedSlots, 0};
    }
    if (threadIdx.x < kOwnedSlots) describe_owned(threadIdx.x);
    __syncthreads();
  }

  __device__ __forceinline__ int sample() const { return sample_; }
  /// The owned tokens' head: a query head or a KV head.
  __device__ __forceinline__ int head() const { return item_.head; }

  /// Where a query head's values start in a [batch, heads, queries] array.
  __device__ __forceinline__ int64_t row_offset(int query_head) const {
    return (int64_t{sample_} * params_.heads.count + query_head) * params_.mask.queries.count;
  }

  __device__ __forceinline__ void load_owned(OwnedTile& tile, const TensorView& tensor) const {
#pragma unroll
    for (int index = 0; index < kOwnedSlots; ++index) {
      Slot slot = shared_.owned[index];
      slot.rows = shared_.unpadded_rows[index];
      tile.load(index, slot, tensor.head(sample_, head()), tensor.token_stride, params_.head_dim);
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
      tile_a.load(n, slots[n], a.head(sample_, head), a.token_stride, params_.head_dim);
      tile_b.load(n, slots[n], b.head(sample_, head), b.token_stride, params_.head_dim);
    }
  }

  /// Runs `load(step, stage, query_head)` one step ahead of `compute(step, stage, query_head)`,
  /// over two stages of shared memory. A warp skips the steps of which it sees nothing.
  template <class Load, class Compute>
  __device__ __forceinline__ void run(Load load, Compute compute) {
    const Interval heads = params_.heads.query_heads(kSide, head());
    for (int query_head = heads.begin; query_head < heads.end; ++query_head) {
      const int list = item_.first_list + query_head - heads.begin;
      const int length = list_length(list);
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

#pragma unroll
    for (int m = 0; m < kWarpSlots; ++m) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Interval reach = params_.mask.reach(kSide, sample_, owned_position(m, half));
#pragma unroll
        for (int n = 0; n < kStepSlots; ++n) {
          const uint32_t seen = visible_columns(step[n], m, reach) >> Fragment::column(0);
#pragma unroll
          for (int i = 0; i < Fragment::kSize; ++i) {
            const uint32_t bit = 1U << (i / 4 * 8 + i % 2);
            if (Fragment::half(i) == half && (seen & bit) == 0) scores.at[m][n].x[i] = -INFINITY;
          }
        }
      }
    }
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
                                       params_.dropout.first_sample + sample_,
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
    const int index = warp() * kWarpSlots + m;
    const int row = Fragment::row(half);
    return (shared_.unpadded_rows[index] >> row & 1) != 0 ? shared_.owned[index].token + row : -1;
  }

  /// Writes a result for the owned tokens, from column `first_column` on.
  template <class Element, int kColumns>
  __device__ __forceinline__ void store_owned(RegisterTile<kWarpSlots, kColumns>& result,
                                              OwnedTile& staging, const TensorView& tensor,
                                              int first_column = 0) const {
    store<Element>(result, staging, shared_.owned, tensor.head(sample_, head()) + first_column,
                   tensor.token_stride, params_.head_dim - first_column);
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
    return shared_.owned[warp() * kWarpSlots + m].position + Fragment::row(half);
  }

  /// A bit for each token of `slot` that a row of this warp's slot `m` sees.
  __device__ __forceinline__ static uint32_t visible_columns(const StreamedSlot& slot, int m,
                                                             Interval reach) {
    const auto below = [&](int end) { return (1U << min(max(end - slot.position, 0), 16)) - 1; };
    const uint32_t paired = slot.seen_by >> (warp() * kWarpSlots + m) & 1;
    return paired * slot.rows & below(reach.end) & ~below(reach.begin);
  }

  __device__ __forceinline__ void describe_owned(int index) {
    const Mask& mask = params_.mask;
    const Tokens& tokens = mask.tokens(kSide);
    const SlotId id = plan_.items != nullptr
                          ? plan_.owned[item_.first_owned + index]
                          : tokens.nth_slot(item_.first_owned + index, {0, kMaxSequenceLength});
    const Slot slot = tokens.slot(id);
    const uint32_t rows = mask.unpadded(kSide, sample_, slot).rows;
    Interval first{0, 0};
    Interval last{0, 0};
    if (rows != 0) {
      first = mask.reach(kSide, sample_, slot.position + __ffs(rows) - 1);
      last = mask.reach(kSide, sample_, slot.position + 31 - __clz(rows));
    }
    shared_.owned[index] = slot;
    shared_.unpadded_rows[index] = rows;
    shared_.any_row_reach[index] = {first.begin, last.end};
    shared_.every_row_reach[index] = {last.begin, first.end};
  }

  __device__ __forceinline__ Interval item_reach() const {
    Interval reach{0, 0};
#pragma unroll 1
    for (const Interval& slot_reach : shared_.any_row_reach) reach = reach.hull(slot_reach);
    return reach;
  }

  __device__ __forceinline__ int list_length(int list) const {
    if (plan_.items != nullptr) return plan_.length(plan_.lists[list]);
    return params_.mask.tokens(other(kSide)).num_slots(item_reach());
  }

  __device__ __forceinline__ StreamedSlot describe_streamed(int list, int n) const {
    const Tokens& tokens = params_.mask.tokens(other(kSide));
    const ListEntry entry = plan_.items != nullptr
                                ? plan_.entry(plan_.lists[list], n)
                                : ListEntry{tokens.nth_slot(n, item_reach()), ~0U};
    const Slot slot = params_.mask.unpadded(other(kSide), sample_, tokens.slot(entry.slot));
    const Interval positions{slot.position, slot.position + kSlotTokens};
    uint32_t seen = 0;
    uint32_t fully_seen = 0;
#pragma unroll 1
    for (int index = 0; index < kOwnedSlots; ++index) {
      const bool any = positions.intersect(shared_.any_row_reach[index]).size() > 0;
      const bool all = positions.intersect(shared_.every_row_reach[index]).size() == kSlotTokens;
      seen |= static_cast<uint32_t>(any && slot.rows != 0) << index;
      fully_seen |= static_cast<uint32_t>(all && slot.rows == kWholeSlot) << index;
    }
    return {slot.token, slot.position, static_cast<uint16_t>(slot.rows),
            static_cast<uint8_t>(seen & entry.owners),
            static_cast<uint8_t>(fully_seen & entry.owners)};
  }

  /// Each thread looks at one entry of the list from `first` on. Those that some owned slot sees
  /// are packed into dense steps, so padding and other documents cost no product. Returns the
  /// steps.
  __device__ __forceinline__ int gather(int list, int first, int length) {
    const int n = first + threadIdx.x;
    const StreamedSlot slot = n < length ? describe_streamed(list, n) : StreamedSlot{};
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
  WorkItem item_;
  int sample_;
};

}  // namespace seqweave::kernels::sm80
