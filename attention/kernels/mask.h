// The part of the mask that is not a block layout, in a form that host and device code share.
#pragma once

#include <cstdint>

#include "seqweave/experimental/side.h"
#include "seqweave/window.h"

#ifdef __CUDACC__
#define SEQWEAVE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SEQWEAVE_HOST_DEVICE inline
#endif

namespace seqweave::kernels {

/// Kernels gather tokens in slots: aligned groups of this many positions of the whole sequence.
constexpr int kSlotTokens = 16;
constexpr uint32_t kWholeSlot = 0xffff;
/// The most runs of consecutive positions that the queries or the keys of one call may form.
constexpr int kMaxRuns = 4;
/// Positions, with a band's reach added, must fit 32 bits.
constexpr int kMaxSequenceLength = 1 << 29;

using experimental::Side;

SEQWEAVE_HOST_DEVICE constexpr Side other(Side side) {
  return side == Side::kQueries ? Side::kKeys : Side::kQueries;
}

SEQWEAVE_HOST_DEVICE constexpr int lesser(int a, int b) {
  return a < b ? a : b;
}

SEQWEAVE_HOST_DEVICE constexpr int greater(int a, int b) {
  return a < b ? b : a;
}

SEQWEAVE_HOST_DEVICE constexpr int ceil_div(int a, int b) {
  return (a + b - 1) / b;
}

/// The half-open range [begin, end).
struct Interval {
  int begin;
  int end;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int size() const { return greater(end - begin, 0); }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE bool contains(int x) const { return begin <= x && x < end; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval intersect(Interval b) const {
    return {greater(begin, b.begin), lesser(end, b.end)};
  }
  /// The smallest interval that holds both.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval hull(Interval b) const {
    if (size() == 0) return b;
    return b.size() == 0 ? *this : Interval{lesser(begin, b.begin), greater(end, b.end)};
  }
  /// The aligned groups of `unit` that it touches. It must not reach below zero.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval in_units(int unit) const {
    return size() == 0 ? Interval{0, 0} : Interval{begin / unit, ceil_div(end, unit)};
  }
};

/// Names the slot that starts at position `index * kSlotTokens`, as far as one run holds it.
struct SlotId {
  int run;
  int index;
};

constexpr int kNoRun = -1;

struct Slot {
  int token;      ///< Row 0's index in the tensor. Rows that are not held may lie outside it.
  int position;   ///< Row 0's position in the whole sequence.
  uint32_t rows;  ///< A bit for each row that is held.
};

/// Which positions of the whole sequence a tensor's tokens are.
struct Tokens {
  int count;
  int num_runs;
  Interval positions[kMaxRuns];
  int first_token[kMaxRuns];

  SEQWEAVE_HOST_DEVICE void append(Interval run) {
    positions[num_runs] = run;
    first_token[num_runs++] = count;
    count += run.size();
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval held(SlotId id) const {
    if (id.run == kNoRun) return {0, 0};
    return positions[id.run].intersect({id.index * kSlotTokens, (id.index + 1) * kSlotTokens});
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE Slot slot(SlotId id) const {
    const Interval rows = held(id);
    if (rows.size() == 0) return {0, 0, 0};
    const int position = id.index * kSlotTokens;
    return {first_token[id.run] + position - positions[id.run].begin, position,
            ((1U << rows.size()) - 1) << (rows.begin - position)};
  }

  /// How many slots hold a position of `within`.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int num_slots(Interval within) const {
    int slots = 0;
    for (int run = 0; run < num_runs; ++run) {
      slots += positions[run].intersect(within).in_units(kSlotTokens).size();
    }
    return slots;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int num_slots() const {
    return num_slots({0, kMaxSequenceLength});
  }

  /// A slot's place among all that are held.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int slot_number(SlotId id) const {
    int number = id.index - positions[id.run].begin / kSlotTokens;
    for (int run = 0; run < id.run; ++run) number += positions[run].in_units(kSlotTokens).size();
    return number;
  }

  /// The n-th of the slots that hold a position of `within`; past the last, one of `kNoRun`.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE SlotId nth_slot(int n, Interval within) const {
    for (int run = 0; run < num_runs; ++run) {
      const Interval slots = positions[run].intersect(within).in_units(kSlotTokens);
      if (n < slots.size()) return {run, slots.begin + n};
      n -= slots.size();
    }
    return {kNoRun, 0};
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE SlotId nth_slot(int n) const {
    return nth_slot(n, {0, kMaxSequenceLength});
  }
};

/// Causal and window masks: query i sees key j if i - before <= j <= i + after. Either may be
/// negative, but not their sum. A side with no limit is kMaxSequenceLength.
struct Band {
  int before;
  int after;

  /// For queries that stand `offset` positions further on among the keys.
  static Band of(bool causal, WindowSides sides, int64_t offset) {
    const auto reach = [](int64_t side, int64_t shift) {
      const bool bounded = side >= 0 && side < kMaxSequenceLength - shift;
      return bounded ? static_cast<int>(side + shift) : kMaxSequenceLength;
    };
    return {reach(sides.left, -offset), reach(causal ? 0 : sides.right, offset)};
  }

  /// `window` is 0 for none.
  static Band of(bool causal, int64_t window) { return of(causal, {window - 1, window - 1}, 0); }

  /// The positions of the other side that any of `tokens` is paired with.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval reach(Side side, Interval tokens) const {
    if (tokens.size() == 0) return {0, 0};
    return side == Side::kQueries ? Interval{tokens.begin - before, tokens.end + after}
                                  : Interval{tokens.begin - after, tokens.end + before};
  }
};

/// The queries that may see a key.
struct alignas(16) Spans {
  Interval of[2];
};

struct Mask {
  Tokens queries;
  Tokens keys;
  Band band;
  int sequence_length;
  const Interval* documents;  ///< [batch, sequence_length]: each token's document. May be null.
  const bool* key_mask;       ///< [batch, sequence_length]: false for padding. May be null.
  const Spans* spans;         ///< [batch, sequence_length], within the queries. May be null.

  [[nodiscard]] SEQWEAVE_HOST_DEVICE const Tokens& tokens(Side side) const {
    return side == Side::kQueries ? queries : keys;
  }

  /// The positions of the other side that band and document allow for one token. Neither end falls
  /// as the position rises, so the first and last rows of a slot bound the rows between them.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval reach(Side side, int sample, int position) const {
    const Interval allowed = band.reach(side, {position, position + 1});
    if (documents == nullptr || position >= sequence_length) return allowed;
    return allowed.intersect(documents[int64_t{sample} * sequence_length + position]);
  }

  /// A slot without its padded keys.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Slot unpadded(Side side, int sample, Slot slot) const {
    if (side == Side::kQueries || key_mask == nullptr) return slot;
    const bool* real = key_mask + int64_t{sample} * sequence_length + slot.position;
    for (int row = 0; row < kSlotTokens; ++row) {
      if ((slot.rows >> row & 1U) != 0 && !real[row]) slot.rows &= ~(1U << row);
    }
    return slot;
  }
};

}  // namespace seqweave::kernels
