// The planner's kernels, in the order in which they run. Where something lies in memory differs
// from run to run, but the lists and the parts do not.
#include "attention/kernels/planner/items.cuh"
#include "attention/kernels/planner/lists.cuh"

namespace seqweave::kernels::planner {
namespace {

__global__ void bound_spans_kernel(const __grid_constant__ Workspace work) {
  const int64_t number = thread_number();
  if (number >= work.num_slot_spans) return;
  const int length = work.mask.sequence_length;
  const Spans* of_keys = work.mask.spans + number / work.key_slots() * length;
  const int first = static_cast<int>(number % work.key_slots()) * kSlotTokens;
  SlotSpans bounds{};
  if (first < length) bounds = {of_keys[first], of_keys[first]};
  for (int key = first + 1; key < lesser(first + kSlotTokens, length); ++key) {
    const Spans spans = of_keys[key];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      bounds.of_any_key.of[n] = bounds.of_any_key.of[n].hull(spans.of[n]);
      bounds.of_every_key.of[n] = bounds.of_every_key.of[n].intersect(spans.of[n]);
    }
  }
  work.slot_spans[number] = bounds;
  Spans of_chunk;
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const Interval own = bounds.of_any_key.of[n];
    of_chunk.of[n] = {
        __reduce_min_sync(ptx::kAllLanes, own.size() > 0 ? own.begin : kMaxSequenceLength),
        __reduce_max_sync(ptx::kAllLanes, own.size() > 0 ? own.end : 0)};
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

__global__ __launch_bounds__(kThreads,
                             2) void lists_kernel(const __grid_constant__ Workspace work) {
  __shared__ ListMaker::Shared shared[kThreads / kLanes];
  const int64_t list = thread_number() / kLanes;
  if (list < work.num_lists) ListMaker(work, shared[warp()], static_cast<int>(list)).make();
}

__global__ void count_items_kernel(const __grid_constant__ Workspace work) {
  const int64_t number = thread_number();
  if (number < work.most_parts) work.items[work.whole_items + number].sample = -1;
  if (number >= work.whole_items) return;
  const PlacedItem placed(work, static_cast<int>(number));
  atomicAdd(&work.counters->bin_sizes[placed.bin], placed.item.num_parts);
}

__global__ void write_items_kernel(const __grid_constant__ Workspace work) {
  __shared__ int bin_starts[kBins];
  find_bin_starts(work.counters->bin_sizes, bin_starts);
  if (thread_number() >= work.whole_items) return;
  auto [item, bin] = PlacedItem(work, static_cast<int>(thread_number()));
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

  cudaError_t status = cudaMemsetAsync(memory, 0, work.zeroed_bytes, stream);
  const auto run = [&](void (*kernel)(Workspace), int64_t threads) {
    if (status != cudaSuccess) return;
    status = launch(kernel, {(threads + kThreads - 1) / kThreads, kThreads}, stream, work);
  };
  run(bound_spans_kernel, work.num_slot_spans);
  if (work.is_transposed()) {
    run(visit_buckets_kernel<false>, work.num_choices);
    run(place_buckets_kernel, work.num_buckets);
    run(visit_buckets_kernel<true>, work.num_choices);
  }
  run(lists_kernel, work.num_lists * kLanes);
  run(count_items_kernel, std::max<int64_t>(work.whole_items, work.most_parts));
  run(write_items_kernel, work.whole_items);
  return status;
}

}  // namespace seqweave::kernels::planner
