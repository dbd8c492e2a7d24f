// The planner's kernels, in the order in which they run. Where something lies in memory differs
// from run to run, but the lists and the parts do not.
#include "attention/kernels/planner/items.cuh"
#include "attention/kernels/planner/lists.cuh"
#include "attention/kernels/status.h"

namespace seqweave::kernels::planner {
namespace {

__global__ void bound_spans_kernel(const __grid_constant__ Workspace work) {
  const int64_t number = thread_number();
  if (number >= work.num_slot_spans) return;
  const int length = work.mask.sequence_length;
  const Spans* of_keys = work.mask.spans + number / work.key_slots() * length;
  const int first = static_cast<int>(number % work.key_slots()) * kSlotTokens;
  // The last key stands in for those after it.
  const Spans of_first = of_keys[lesser(first, length - 1)];
  SpanBounds bounds{of_first, of_first};
#pragma unroll
  for (int key = 1; key < kSlotTokens; ++key) {
    const Spans spans = of_keys[lesser(first + key, length - 1)];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      bounds.of_any_key.of[n] = bounds.of_any_key.of[n].hull(spans.of[n]);
      bounds.of_every_key.of[n] = bounds.of_every_key.of[n].intersect(spans.of[n]);
    }
  }
  work.slot_spans[number] = bounds;
  SpanBounds of_chunk;
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const Interval any = bounds.of_any_key.of[n];
    const Interval every = bounds.of_every_key.of[n];
    of_chunk.of_any_key.of[n] = {
        __reduce_min_sync(ptx::kAllLanes, any.size() > 0 ? any.begin : kMaxSequenceLength),
        __reduce_max_sync(ptx::kAllLanes, any.size() > 0 ? any.end : 0)};
    of_chunk.of_every_key.of[n] = {__reduce_max_sync(ptx::kAllLanes, every.begin),
                                   __reduce_min_sync(ptx::kAllLanes, every.end)};
  }
  if (lane() == 0) work.chunk_spans[number / kChunkSlots] = of_chunk;
}

/// Moves on the end of the bucket of each choice: to count them, and later to fill the buckets.
template <bool kFills>
__global__ void visit_buckets_kernel(const __grid_constant__ Workspace work) {
  if (thread_number() >= work.num_choices) return;
  const auto number = static_cast<int>(thread_number());
  const int rows = number / work.selection.width;
  int row = rows % work.held_rows;
  for (int run = 0;; ++run) {
    const Interval held = work.mask.queries.positions[run].in_units(work.selection.query_block);
    if (row < held.size()) {
      row += held.begin;
      break;
    }
    row -= held.size();
  }
  const int head = rows / work.held_rows % work.list_heads;
  const int sample = rows / work.held_rows / work.list_heads;
  const int block = work.choice(sample, head, row, number % work.selection.width);
  if (block < 0) return;
  Interval& bucket = work.bucket(sample, head, block);
  if (kFills && work.is_bitmap(bucket)) {
    atomicOr(&work.choosers[bucket.begin + row / 32], 1 << row % 32);
    return;
  }
  const int place = atomicAdd(&bucket.end, 1);
  if (kFills) work.choosers[place] = row;
}

__global__ void place_buckets_kernel(const __grid_constant__ Workspace work) {
  if (thread_number() >= work.num_buckets) return;
  Interval& bucket = work.buckets[thread_number()];
  const int begin = atomicAdd(&work.counters->choosers, bucket.end);
  bucket = {begin, work.is_bitmap(bucket) ? begin + bucket.end : begin};
}

/// For a whole block: adds each warp's term to a counter, and returns its value before that term.
/// Atomics on one address take turns, so the block has only one.
template <class Number>
__device__ Number add_terms(Number& counter, Number term) {
  __shared__ Number terms[kWarps], before_block;
  if (lane() == 0) terms[warp()] = term;
  __syncthreads();
  const auto sum_below = [&](int end) {
    Number sum = 0;
    for (int n = 0; n < end; ++n) sum += terms[n];
    return sum;
  };
  if (threadIdx.x == 0) before_block = atomicAdd(&counter, sum_below(kWarps));
  __syncthreads();
  return before_block + sum_below(warp());
}

__global__ __launch_bounds__(kThreads,
                             3) void lists_kernel(const __grid_constant__ Workspace work) {
  __shared__ ListMaker::Shared shared[kWarps];
  const int64_t list = thread_number() / kLanes;
  const bool exists = list < work.num_lists;
  ListMaker maker(work, shared[warp()], exists ? static_cast<int>(list) : 0);
  const int room = exists ? maker.room() : 0;
  const int first = add_terms(work.counters->segments, room);
  add_terms<unsigned long long>(work.counters->streamed_slots,
                                exists ? maker.make(first, room) : 0);
}

__global__ void count_items_kernel(const __grid_constant__ Workspace work) {
  const int64_t number = thread_number();
  if (number < work.most_parts) work.items[work.whole_items + number].sample = -1;
  if (number >= work.whole_items) return;
  const PlacedItem placed(work, static_cast<int>(number));
  work.bins[number] = placed.bin;
  atomicAdd(&work.counters->bin_sizes[placed.bin], placed.item.num_parts);
}

__global__ void write_items_kernel(const __grid_constant__ Workspace work) {
  __shared__ int bin_starts[kBins];
  find_bin_starts(work.counters->bin_sizes, bin_starts);
  if (thread_number() >= work.whole_items) return;
  WorkItem item = PlacedItem(work, static_cast<int>(thread_number())).item;
  const int bin = work.bins[thread_number()];
  const int first = bin_starts[bin] + atomicAdd(&work.counters->bin_cursors[bin], item.num_parts);
  if (item.num_parts > 1) item.first_partial = atomicAdd(&work.counters->partials, item.num_parts);
  for (; item.part < item.num_parts; ++item.part) work.items[first + item.part] = item;
}

}  // namespace

bool fits(const Request& request) {
  const Workspace work(request, nullptr);
  return std::max({work.most_segments, work.num_buckets, work.num_slot_spans,
                   int64_t{work.batch} * work.groups * work.heads.count}) < INT_MAX / 2;
}

size_t plan_bytes(const Request& request) {
  return Workspace(request, nullptr).bytes;
}

cudaError_t make_plan(const Request& request, void* memory, PlanView& plan, cudaStream_t stream) {
  if (!fits(request) || request.owned_slots > kCutShift) return cudaErrorInvalidValue;
  const Workspace work(request, memory);
  plan = {.owned_slots = work.owned_slots,
          .items = work.items,
          .owned = nullptr,
          .lists = work.lists,
          .segments = work.segments,
          .num_items = static_cast<int>(work.whole_items) + work.most_parts,
          .block_slots = work.streamed_block() / kSlotTokens,
          .num_partials = work.most_parts,
          .is_made_on_device = true};

  const auto run = [&](void (*kernel)(Workspace), int64_t threads) {
    return launch(kernel, {(threads + kThreads - 1) / kThreads, kThreads}, stream, work);
  };
  SEQWEAVE_TRY(cudaMemsetAsync(memory, 0, work.zeroed_bytes, stream));
  SEQWEAVE_TRY(run(bound_spans_kernel, work.num_slot_spans));
  if (work.is_transposed()) {
    SEQWEAVE_TRY(run(visit_buckets_kernel<false>, work.num_choices));
    SEQWEAVE_TRY(run(place_buckets_kernel, work.num_buckets));
    SEQWEAVE_TRY(run(visit_buckets_kernel<true>, work.num_choices));
  }
  SEQWEAVE_TRY(run(lists_kernel, work.num_lists * kLanes));
  SEQWEAVE_TRY(run(count_items_kernel, std::max<int64_t>(work.whole_items, work.most_parts)));
  return run(write_items_kernel, work.whole_items);
}

}  // namespace seqweave::kernels::planner
