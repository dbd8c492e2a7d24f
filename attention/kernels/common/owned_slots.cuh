// The mask as a work item sees it. Every kernel applies it through this file.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/kernels/common/results.cuh"
#include "attention/kernels/item_order.h"

namespace seqweave::kernels {

/// A streamed slot, and what the owned slots see of it. `Bits` has a bit for each owned slot.
template <class Bits>
struct StreamedSlotOf {
  int token;
  int position;
  uint16_t rows;
  Bits seen_by;        ///< Those that may see a part of it.
  Bits fully_seen_by;  ///< Those that need no mask.

  __device__ __forceinline__ Slot slot() const { return {token, position, rows}; }
};

/// Lives in shared memory.
template <Side kSide, int kCount>
struct OwnedSlots {
  Slot slots[kCount];
  int numbers[kCount];  ///< By `Tokens::slot_number`; -1 for a slot that holds nothing.
  uint32_t unpadded_rows[kCount];
  Interval any_row_reach[kCount];
  Interval every_row_reach[kCount];

  /// Fills in one slot.
  __device__ __forceinline__ void describe(const Mask& mask, const PlanView& plan,
                                           const WorkItem& item, int index) {
    const Tokens& tokens = mask.tokens(kSide);
    const SlotId id = plan.owned != nullptr ? plan.owned[item.first_owned + index]
                                            : tokens.nth_slot(item.first_owned + index);
    const Slot slot = tokens.slot(id);
    const uint32_t rows = mask.unpadded(kSide, item.sample, slot).rows;
    slots[index] = slot;
    numbers[index] = slot.rows != 0 ? tokens.slot_number(id) : -1;
    unpadded_rows[index] = rows;
    Interval first{0, 0};
    Interval last{0, 0};
    if (rows != 0) {
      first = mask.reach(kSide, item.sample, slot.position + __ffs(rows) - 1);
      last = mask.reach(kSide, item.sample, slot.position + 31 - __clz(rows));
    }
    any_row_reach[index] = {first.begin, last.end};
    const bool is_whole = rows == kWholeSlot && (mask.spans == nullptr || plan.is_made_on_device);
    every_row_reach[index] = is_whole ? Interval{last.begin, first.end} : Interval{0, 0};
  }

  __device__ __forceinline__ int list_length(const Mask& mask, const PlanView& plan,
                                             int list) const {
    if (plan.items != nullptr) return plan.length(plan.lists[list]);
    return mask.tokens(other(kSide)).num_slots(reach());
  }

  __device__ __forceinline__ ListEntry list_entry(const Mask& mask, const PlanView& plan, int list,
                                                  int n) const {
    if (plan.items != nullptr) return plan.entry(plan.lists[list], n);
    return {mask.tokens(other(kSide)).nth_slot(n, reach()), ~0U};
  }

  template <class Bits>
  __device__ __forceinline__ StreamedSlotOf<Bits> classify(const Mask& mask, int sample,
                                                           ListEntry entry) const {
    static_assert(kCount <= 8 * sizeof(Bits));
    const Slot slot =
        mask.unpadded(other(kSide), sample, mask.tokens(other(kSide)).slot(entry.slot));
    const Interval positions{slot.position, slot.position + kSlotTokens};
    uint32_t seen = 0;
    uint32_t fully_seen = 0;
#pragma unroll 1
    for (int index = 0; index < kCount; ++index) {
      const bool any = positions.intersect(any_row_reach[index]).size() > 0;
      const bool all = positions.intersect(every_row_reach[index]).size() == kSlotTokens;
      seen |= static_cast<uint32_t>(any && slot.rows != 0) << index;
      fully_seen |= static_cast<uint32_t>(all && slot.rows == kWholeSlot) << index;
    }
    return {slot.token, slot.position, static_cast<uint16_t>(slot.rows),
            static_cast<Bits>(seen & entry.owners),
            static_cast<Bits>(fully_seen & entry.owners & ~entry.cut_by_spans)};
  }

  /// Whether one of this lane's two rows of a slot is held and is no padding.
  __device__ __forceinline__ bool is_real(int index, int half) const {
    return (unpadded_rows[index] >> Fragment::row(half) & 1) != 0;
  }

  /// The token of such a row, or -1.
  __device__ __forceinline__ int token(int index, int half) const {
    return is_real(index, half) ? slots[index].token + Fragment::row(half) : -1;
  }

  /// Writes the log-sum-exp of a warp's queries, which are the slots from `first` on.
  template <int kRows>
  __device__ __forceinline__ void store(const LogSumExp<kRows>& lse, int first,
                                        float* of_head) const {
    for_each_row<kRows>([&](int m, int half) {
      const int query = token(first + m, half);
      if (query >= 0 && lane() % 4 == 0) of_head[query] = lse.at[m][half];
    });
  }

  /// Overwrites with -inf the scores that the mask hides, for the slots from `first` on.
  template <int kRows, int kColumns, class Streamed>
  __device__ __forceinline__ void hide(RegisterTile<kRows, kColumns>& scores, const Mask& mask,
                                       int sample, int first, const Streamed* step) const {
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      auto kept = ~ScoreBits<kColumns>{0};
      if (__builtin_expect(mask.spans != nullptr, 0))
        kept = within_spans<kColumns>(mask, sample, first + m, step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Interval reach = mask.reach(kSide, sample, slots[first + m].position + Fragment::row(half));
        if (!is_real(first + m, half)) reach = {0, 0};
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          const uint32_t seen = visible_columns(step[n], first + m, reach) >> Fragment::column(0) &
                                static_cast<uint32_t>(kept >> first_bit(n, half));
#pragma unroll
          for (int i = 0; i < Fragment::kSize; ++i) {
            const uint32_t bit = 1U << Fragment::column_offset(i);
            if (Fragment::half(i) == half && (seen & bit) == 0) scores.at[m][n].x[i] = -INFINITY;
          }
        }
      }
    }
  }

 private:
  /// A bit for each token of the slot at `position` that lies in an interval, or in either span.
  __device__ __forceinline__ static uint32_t tokens_within(Interval interval, int position) {
    const auto below = [&](int end) { return (1U << min(max(end - position, 0), 16)) - 1; };
    return below(interval.end) & ~below(interval.begin);
  }

  __device__ __forceinline__ static uint32_t tokens_within(Spans spans, int position) {
    return tokens_within(spans.of[0], position) | tokens_within(spans.of[1], position);
  }

  /// A bit for each of a lane's scores in a row of fragments, at `first_bit` plus its column
  /// offset.
  template <int kColumns>
  using ScoreBits = std::conditional_t<kColumns <= 4, uint32_t, uint64_t>;

  __device__ static constexpr int first_bit(int n, int half) {
    return n / 2 * 16 + n % 2 * 4 + half * 2;
  }

  /// The scores of an owned slot that the spans leave. They are read only for the streamed slots
  /// of which it sees a part. Nothing is unrolled or known outside a step, because the registers
  /// are full.
  template <int kColumns, class Streamed>
  __device__ __forceinline__ auto within_spans(const Mask& mask, int sample, int index,
                                               const Streamed* step) const {
    using Bits = ScoreBits<kColumns>;
    static_assert(kColumns <= 8);
    const int lane = ptx::fresh_thread_index() % kLanes;
    const auto spans = [&](int position, uint32_t rows, int row) {
      if ((rows >> row & 1) == 0) return Spans{};
      return mask.spans[int64_t{sample} * mask.sequence_length + (position + row)];
    };
    const Streamed& probed = step[lane % kColumns];
    const bool is_cut = ((probed.seen_by & ~probed.fully_seen_by) >> index & 1) != 0;
    Bits hidden = 0;
#pragma unroll 1
    for (uint32_t cut = __ballot_sync(ptx::kAllLanes, is_cut && lane < kColumns); cut != 0;
         cut &= cut - 1) {
      const int n = __ffs(cut) - 1;
      if constexpr (kSide == Side::kKeys) {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const Spans own = spans(slots[index].position, unpadded_rows[index], half * 8 + lane / 4);
          const uint32_t columns = ~tokens_within(own, step[n].position) >> lane % 4 * 2;
          hidden |= Bits{columns & 0x303} << first_bit(n, half);
        }
      } else {
        // Each lane finds the queries of one key, and gets those of its own columns.
        const uint32_t queries = ~tokens_within(
            spans(step[n].position, step[n].rows, lane % kSlotTokens), slots[index].position);
#pragma unroll 1
        for (int column = 0; column < 4; ++column) {
          const int offset = column / 2 * 8 + column % 2;
          const uint32_t rows =
              __shfl_sync(ptx::kAllLanes, queries, lane % 4 * 2 + offset) >> lane / 4;
          hidden |= Bits{(rows & 0x1) | (rows >> 6 & 0x4)} << (first_bit(n, 0) + offset);
        }
      }
    }
    return ~hidden;
  }

  __device__ __forceinline__ Interval reach() const {
    Interval all{0, 0};
#pragma unroll 1
    for (const Interval& slot_reach : any_row_reach) all = all.hull(slot_reach);
    return all;
  }

  /// A bit for each token of `slot` that a row of an owned slot sees.
  template <class Streamed>
  __device__ __forceinline__ static uint32_t visible_columns(const Streamed& slot, int owner,
                                                             Interval reach) {
    const uint32_t paired = slot.seen_by >> owner & 1;
    return paired * slot.rows & tokens_within(reach, slot.position);
  }
};

}  // namespace seqweave::kernels
