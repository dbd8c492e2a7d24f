// The sizes of a plan that is made on the device, and the arrays that its kernels share.
#pragma once

#include <algorithm>
#include <numeric>

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/planner/planner.h"
#include "attention/kernels/workspace_cursor.h"

namespace seqweave::kernels::planner {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
/// Spans can cut a list into any number of segments. The last of these covers all the rest.
constexpr int kSpanSegments = 1024;
/// Items are sorted by when they should start, into so many bins.
constexpr int kBins = 4 * kThreads;
/// An item is split into parts of at least so many slots, and of at least this share of what one
/// block does in the launch.
constexpr int kLeastPartSlots = 256;
constexpr int kPartsPerBlock = 4;

/// Bounds on the spans of the keys of a slot, or of a chunk.
struct alignas(16) SpanBounds {
  Spans of_any_key;
  Spans of_every_key;
};

/// A chunk is so many aligned slots. Its bounds let a list pass over all of them at once.
constexpr int kChunkSlots = kLanes;

/// These start at zero.
struct Counters {
  unsigned long long streamed_slots;  ///< By all items.
  int choosers;
  int segments;
  int partials;
  int bin_sizes[kBins];
  int bin_cursors[kBins];
};

/// How many aligned blocks the runs touch. One that two runs share counts twice.
SEQWEAVE_HOST_DEVICE int count_held_blocks(const Tokens& tokens, int block) {
  int count = 0;
  for (int run = 0; run < tokens.num_runs; ++run)
    count += tokens.positions[run].in_units(block).size();
  return count;
}

/// A group is the consecutive slots that an item owns. It has a list for each sample and each head
/// of the selection, which the query heads share.
struct Workspace : Request {
  Workspace(const Request& request, void* memory) : Request(request) {
    if (!has_selection()) {
      selection = {.heads = {heads.count, 0, heads.count},
                   .query_block = kSlotTokens,
                   .key_block = kSlotTokens};
    }
    groups = ceil_div(mask.tokens(side).num_slots(), owned_slots);
    list_heads = selection.heads.count_on(Side::kKeys);
    key_blocks = ceil_div(mask.sequence_length, selection.key_block);
    held_rows = count_held_blocks(mask.queries, selection.query_block);
    int end_of_queries = 0;
    for (const Interval run : mask.queries.positions)
      end_of_queries = greater(end_of_queries, run.end);
    bitmap_words = ceil_div(ceil_div(end_of_queries, selection.query_block), 32);
    const int64_t all_heads = int64_t{batch} * list_heads;
    num_lists = all_heads * groups;
    num_choices = all_heads * held_rows * selection.width;
    num_buckets = is_transposed() ? all_heads * key_blocks : 0;
    num_slot_spans = mask.spans != nullptr ? int64_t{batch} * key_slots() : 0;
    whole_items = int64_t{batch} * heads.count_on(side) * groups;
    most_segments = has_selection() ? num_choices * groups_per_block() + num_lists * kMaxRuns
                                    : num_lists * span_segments();
    const int64_t longest = int64_t{count_held_blocks(mask.tokens(other(side)), streamed_block())} *
                            (streamed_block() / kSlotTokens);
    const double most_slots = static_cast<double>(batch) * heads.count * groups * longest;
    most_parts = may_split ? static_cast<int>(std::min<double>(most_slots / kLeastPartSlots,
                                                               kPartsPerBlock * blocks_at_once))
                           : 0;

    WorkspaceCursor cursor(memory);
    counters = cursor.take<Counters>(1);
    buckets = cursor.take<Interval>(num_buckets);
    choosers = cursor.take<int>(is_transposed() ? num_choices : 0);
    zeroed_bytes = cursor.bytes();
    slot_spans = cursor.take<SpanBounds>(num_slot_spans);
    chunk_spans = cursor.take<SpanBounds>(num_slot_spans / kChunkSlots);
    segments = cursor.take<Segment>(most_segments);
    lists = cursor.take<Interval>(int64_t{batch} * groups * heads.count);
    items = cursor.take<WorkItem>(whole_items + most_parts);
    bins = cursor.take<int>(whole_items);
    bytes = cursor.bytes();
  }

  SEQWEAVE_HOST_DEVICE bool has_selection() const { return selection.indices != nullptr; }
  SEQWEAVE_HOST_DEVICE bool is_transposed() const { return has_selection() && side == Side::kKeys; }
  SEQWEAVE_HOST_DEVICE int streamed_block() const { return selection.block(other(side)); }
  /// In whole chunks.
  SEQWEAVE_HOST_DEVICE int key_slots() const {
    return ceil_div(mask.sequence_length, kChunkSlots * kSlotTokens) * kChunkSlots;
  }
  SEQWEAVE_HOST_DEVICE int span_segments() const {
    return lesser(kSpanSegments, mask.tokens(other(side)).num_slots());
  }

  /// The n-th key block that a block of queries chose, or -1.
  __device__ int choice(int sample, int head, int row, int n) const {
    const int64_t* strides = selection.strides;
    const int64_t at = sample * strides[0] + head * strides[1] + row * strides[2] + n * strides[3];
    const int64_t block = selection.is_int64 ? static_cast<const int64_t*>(selection.indices)[at]
                                             : static_cast<const int*>(selection.indices)[at];
    return block >= 0 && block < key_blocks ? static_cast<int>(block) : -1;
  }

  __device__ Interval& bucket(int sample, int head, int key_block) const {
    return buckets[(sample * list_heads + head) * key_blocks + key_block];
  }

  /// A bucket with room for a bit for each query block holds those, which need no sorting.
  __device__ bool is_bitmap(Interval bucket) const { return bucket.size() >= bitmap_words; }

  /// Into `lists`.
  __device__ int first_list(int sample, int group) const {
    return (sample * groups + group) * heads.count;
  }

  int groups, list_heads, key_blocks, held_rows, bitmap_words, most_parts;
  int64_t num_lists, num_choices, num_buckets, num_slot_spans, whole_items, most_segments;
  size_t zeroed_bytes, bytes;

  Counters* counters;
  Interval* buckets;       ///< [batch, list_heads, key_blocks]: ranges of `choosers`.
  int* choosers;           ///< The query blocks that chose a key block, in any order.
  SpanBounds* slot_spans;  ///< [batch, key_slots()]
  SpanBounds* chunk_spans;
  Segment* segments;
  Interval* lists;  ///< [batch, groups, query heads]
  WorkItem* items;
  int* bins;  ///< Of the whole items. Computed twice, one on an edge might round to two bins.

 private:
  /// The most groups that hold a part of one block. Each further run can split a slot in two.
  int groups_per_block() const {
    const Tokens& owned = mask.tokens(side);
    const int slots = selection.block(side) / kSlotTokens;
    // How far into a group a block can start.
    const bool starts_with_block =
        owned.num_runs == 1 && owned.positions[0].begin % selection.block(side) == 0;
    const int latest = owned_slots - (starts_with_block ? std::gcd(slots, owned_slots) : 1);
    return lesser(ceil_div(latest + slots + owned.num_runs - 1, owned_slots), groups);
  }
};

__device__ __forceinline__ int64_t thread_number() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

}  // namespace seqweave::kernels::planner
