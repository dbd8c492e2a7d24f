// A warp makes one list: the streamed blocks that a group sees, in rising order and without
// repeats.
#pragma once

#include "attention/kernels/planner/workspace.cuh"

namespace seqweave::kernels::planner {

/// What a streamed block is to a group: a bit for each owned slot that sees some of it, and above
/// them a bit for each that the spans let see only a part.
using Pairing = uint32_t;
constexpr int kCutShift = 16;
constexpr Pairing kAllOwners = (1U << kCutShift) - 1;

/// Joins the blocks of one run that follow each other with the same pairing.
class SegmentWriter {
 public:
  __device__ SegmentWriter(Segment* segments, int room, int block_slots)
      : segments_(segments), room_(room), block_slots_(block_slots) {}

  __device__ int count() const { return count_; }
  __device__ int slots() const { return slots_; }

  __device__ void begin_run(int run) {
    run_ = run;
    next_block_ = -1;
    is_filling_ = false;
  }

  /// Each lane passes a block and its pairing, which may be 0. The blocks must rise.
  __device__ void add(int block, Pairing pairing) {
    const uint32_t seen = __ballot_sync(ptx::kAllLanes, pairing != 0);
    if (seen == 0) return;
    const Pairing left = __shfl_up_sync(ptx::kAllLanes, pairing, 1);
    const int after_left = __shfl_up_sync(ptx::kAllLanes, block, 1) + 1;
    const bool follows = lane() > 0 ? block == after_left && pairing == left
                                    : block == next_block_ && pairing == last_;
    const uint32_t starts = __ballot_sync(ptx::kAllLanes, pairing != 0 && !follows);
    __syncwarp();  // Another lane may have written this segment's end before.
    if (is_filling_ || count_ + __popc(starts) > room_) return fill(block, seen);

    const uint32_t up_to_own = ~0U >> (kLanes - 1 - lane());
    Segment* own = segments_ + count_ + __popc(starts & up_to_own) - 1;
    if ((starts >> lane() & 1) != 0) open(*own, block, pairing);
    const uint32_t continued = (seen & ~starts) >> 1;
    if (((seen & ~continued) >> lane() & 1) != 0) {
      own->end = slots_ + __popc(seen & up_to_own) * block_slots_;
    }
    count_ += __popc(starts);
    slots_ += __popc(seen) * block_slots_;
    last_ = __shfl_sync(ptx::kAllLanes, pairing, kLanes - 1);
    next_block_ = __shfl_sync(ptx::kAllLanes, block, kLanes - 1) + 1;
  }

 private:
  __device__ void open(Segment& segment, int block, Pairing pairing) const {
    segment.run = run_;
    segment.first_block = block;
    segment.stride = 1;
    segment.owners = pairing & kAllOwners;
    segment.cut_by_spans = pairing >> kCutShift;
  }

  /// With no room left, one more segment takes the rest of the run, gaps included. The spans
  /// themselves then decide about each score.
  __device__ void fill(int block, uint32_t seen) {
    if (!is_filling_) {
      is_filling_ = true;
      next_block_ = __shfl_sync(ptx::kAllLanes, block, __ffs(seen) - 1);
      if (lane() == 0) open(segments_[count_], next_block_, ~Pairing{0});
      ++count_;
    }
    const int end = __shfl_sync(ptx::kAllLanes, block, kLanes - 1 - __clz(seen)) + 1;
    slots_ += (end - next_block_) * block_slots_;
    next_block_ = end;
    if (lane() == 0) segments_[count_ - 1].end = slots_;
  }

  Segment* segments_;
  int room_;
  int block_slots_;
  int count_ = 0;
  int slots_ = 0;
  int run_ = 0;
  int next_block_ = -1;
  Pairing last_ = 0;
  bool is_filling_ = false;
};

class ListMaker {
 public:
  /// A selection is put in order through a window of so many blocks.
  static constexpr int kWindow = 1024;

  struct alignas(16) Shared {
    Pairing window[kWindow];
    Interval owned[kCutShift];  ///< The positions of each slot.
  };

  __device__ ListMaker(const Workspace& work, Shared& shared, int list)
      : work_(work),
        shared_(shared),
        group_(list % work.groups),
        head_(list / work.groups % work.list_heads),
        sample_(list / work.groups / work.list_heads) {
    const Tokens& tokens = work.mask.tokens(work.side);
    Interval own{0, 0};
    if (lane() < work.owned_slots) {
      own = shared.owned[lane()] = tokens.held(tokens.nth_slot(group_ * work.owned_slots + lane()));
    }
    __syncwarp();
    num_owned_ = __popc(__ballot_sync(ptx::kAllLanes, own.size() > 0));
    own_block_ = own.size() > 0 ? own.begin / work.selection.block(work.side) : -1;
    reach_ = {work.mask.reach(work.side, sample_, shared.owned[0].begin).begin,
              work.mask.reach(work.side, sample_, shared.owned[num_owned_ - 1].end - 1).end};
  }

  /// The most segments that the list can need.
  __device__ int room() const {
    if (!work_.has_selection()) return work_.span_segments();
    int room = kMaxRuns;
    for_each_owned_block([&](int block, Pairing) { room += choices_of(block).size(); });
    return room;
  }

  /// Writes the list from segment `first` on. Returns the slots that all its heads stream.
  __device__ uint64_t make(int first, int room) {
    // Each run may have to be filled, unless there is room for all that there can be.
    const bool may_fill = !work_.has_selection() && room == kSpanSegments;
    SegmentWriter writer(work_.segments + first, may_fill ? room - kMaxRuns : room,
                         work_.streamed_block() / kSlotTokens);
    const Tokens& streamed = work_.mask.tokens(other(work_.side));
    for (int run = 0; run < streamed.num_runs; ++run) {
      const Interval positions = streamed.positions[run].intersect(reach_);
      writer.begin_run(run);
      work_.has_selection() ? add_selected(writer, positions) : add_all(writer, positions);
    }

    const Interval heads = work_.selection.heads.query_heads(Side::kKeys, head_);
    for (int head = heads.begin + lane(); head < heads.end; head += kLanes) {
      work_.lists[work_.first_list(sample_, group_) + head] = {first, first + writer.count()};
    }
    return uint64_t{1} * writer.slots() * heads.size();
  }

 private:
  /// Calls `visit(block, owners)` for each block of the selection that the group has slots of.
  template <class Visit>
  __device__ void for_each_owned_block(Visit visit) const {
    for (int index = 0; index < num_owned_;) {
      const int block = __shfl_sync(ptx::kAllLanes, own_block_, index);
      const Pairing owners = __ballot_sync(ptx::kAllLanes, own_block_ == block);
      visit(block, owners);
      index += __popc(owners);
    }
  }

  __device__ Interval choices_of(int block) const {
    return work_.is_transposed() ? work_.bucket(sample_, head_, block)
                                 : Interval{0, work_.selection.width};
  }

  __device__ void add_all(SegmentWriter& writer, Interval positions) const {
    const Interval chunks = positions.in_units(kChunkSlots * kSlotTokens);
    const Interval slots = positions.in_units(kSlotTokens);
    for (int first = chunks.begin; first < chunks.end; first += kLanes) {
      const int own = first + lane();
      const Pairing of_own = own < chunks.end ? pair_with<kChunkSlots>(own, positions) : 0;
      uint32_t seen = __ballot_sync(ptx::kAllLanes, (of_own & kAllOwners) != 0);
      for (; seen != 0; seen &= seen - 1) {
        const int slot = (first + __ffs(seen) - 1) * kChunkSlots + lane();
        // The slots of a chunk that is not cut are all alike.
        Pairing pairing = __shfl_sync(ptx::kAllLanes, of_own, __ffs(seen) - 1);
        if (!slots.contains(slot)) pairing = 0;
        if ((pairing >> kCutShift & pairing) != 0) pairing = pair_with<1>(slot, positions);
        writer.add(slot, of_owners(pairing, kAllOwners));
      }
    }
  }

  /// How many of the queries one of the spans holds.
  __device__ static int most_within(Interval queries, const Spans& spans) {
    return greater(queries.intersect(spans.of[0]).size(), queries.intersect(spans.of[1]).size());
  }

  __device__ void add_selected(SegmentWriter& writer, Interval positions) const {
    const Interval blocks = positions.in_units(work_.streamed_block());
    for (int begin = blocks.begin; begin < blocks.end;) {
      const Interval window{begin, lesser(begin + kWindow, blocks.end)};
      begin = mark(window);
      const int chosen = compact(window.size());
      for (int first = 0; first < chosen; first += kLanes) {
        const uint32_t entry = first + lane() < chosen ? shared_.window[first + lane()] : 0;
        const int block = window.begin + static_cast<int>(entry >> kCutShift);
        Pairing pairing = entry & kAllOwners;
        if (pairing != 0 && work_.mask.spans != nullptr)
          pairing = by_spans(pairing, block, positions);
        writer.add(block, pairing);
      }
    }
  }

  /// Moves the window's chosen blocks to its front, each with its old place above its owners.
  /// Returns how many they are.
  __device__ int compact(int size) const {
    int count = 0;
#pragma unroll 4
    for (int first = 0; first < size; first += kLanes) {
      const Pairing owners = shared_.window[first + lane()];
      const uint32_t chosen = __ballot_sync(ptx::kAllLanes, owners != 0);
      __syncwarp();
      if (owners != 0) {
        shared_.window[count + __popc(chosen & ((1U << lane()) - 1))] =
            (first + lane()) << kCutShift | owners;
      }
      count += __popc(chosen);
    }
    __syncwarp();
    return count;
  }

  /// Leaves the owners of each block of the window there. Returns the first chosen block after it.
  __device__ int mark(Interval window) const {
    __syncwarp();
    for (int n = 0; 4 * n < window.size(); n += kLanes) {
      reinterpret_cast<uint4*>(shared_.window)[n + lane()] = {};
    }
    __syncwarp();
    int next = INT_MAX;
    for_each_owned_block([&](int own, Pairing owners) {
      const Interval choices = choices_of(own);
      if (work_.is_transposed() && work_.is_bitmap(choices)) {
        for (int block = window.begin + lane(); block < window.end; block += kLanes) {
          if ((work_.choosers[choices.begin + block / 32] >> block % 32 & 1) != 0) {
            atomicOr(&shared_.window[block - window.begin], owners);
          }
        }
        next = window.end;
        return;
      }
#pragma unroll 4
      for (int n = choices.begin + lane(); n < choices.end; n += kLanes) {
        const int block =
            work_.is_transposed() ? work_.choosers[n] : work_.choice(sample_, head_, own, n);
        if (window.contains(block)) atomicOr(&shared_.window[block - window.begin], owners);
        if (block >= window.end) next = lesser(next, block);
      }
    });
    __syncwarp();
    return __reduce_min_sync(ptx::kAllLanes, next);
  }

  /// What the spans leave of a streamed block's owners, as far as the block lies `within`.
  __device__ Pairing by_spans(Pairing owners, int block, Interval within) const {
    const int size = work_.streamed_block();
    const Interval positions = within.intersect({block * size, (block + 1) * size});
    const Interval slots = positions.in_units(kSlotTokens);
    Pairing pairing = 0;
    for (int slot = slots.begin; slot < slots.end; ++slot) pairing |= pair_with<1>(slot, within);
    return of_owners(pairing, owners);
  }

  /// The n-th streamed slot or chunk, as far as it lies `within`. It counts as cut also for an
  /// owned slot that sees nothing of it.
  template <int kSlots>
  __device__ Pairing pair_with(int n, Interval within) const {
    constexpr int kTokens = kSlots * kSlotTokens;
    const Interval streamed = within.intersect({n * kTokens, (n + 1) * kTokens});
    const int first_slot = sample_ * work_.key_slots();
    const bool owns_keys = work_.side == Side::kKeys;
    const SpanBounds* of_streamed = kSlots == 1 ? work_.slot_spans : work_.chunk_spans;
    Pairing pairing = 0;
#pragma unroll 2
    for (int index = 0; index < num_owned_; ++index) {
      const Interval own = shared_.owned[index];
      const Interval queries = owns_keys ? streamed : own;
      const SpanBounds spans = owns_keys ? work_.slot_spans[first_slot + own.begin / kSlotTokens]
                                         : of_streamed[first_slot / kSlots + n];
      const Pairing is_seen = most_within(queries, spans.of_any_key) > 0;
      const Pairing is_cut = most_within(queries, spans.of_every_key) < queries.size();
      pairing |= (is_seen | is_cut << kCutShift) << index;
    }
    return pairing;
  }

  /// Only these owners' bits, and only of those that see something.
  __device__ static Pairing of_owners(Pairing pairing, Pairing owners) {
    const Pairing seen = pairing & owners;
    return pairing & (seen | seen << kCutShift);
  }

  const Workspace& work_;
  Shared& shared_;
  int group_, head_, sample_;
  int num_owned_;
  int own_block_;  // Of the lane's slot.
  Interval reach_;
};

}  // namespace seqweave::kernels::planner
