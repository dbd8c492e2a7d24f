// How a persistent block feeds its consumer warpgroups. Forward and backward share it.
//
// Each warp of the producer warpgroup has one job. The walker claims work items and turns their
// lists into steps, well ahead. One loader brings each item's owned tiles, and two bring each
// step's streamed tiles. The consumers know nothing of plans: they read what the walker wrote.
#pragma once

#include "attention/kernels/common/warp_step.cuh"
#include "attention/kernels/sm90/scratch.cuh"
#include "attention/kernels/sm90/tile.cuh"

namespace seqweave::kernels::sm90 {

constexpr int kGroupThreads = 128;

/// The barriers of a ring of buffers. The n-th use of the ring takes buffer n % kSize.
template <int kSize>
struct BufferRing {
  ptx::Barrier full[kSize];
  ptx::Barrier empty[kSize];

  __device__ __forceinline__ void init(int readers) {
    for (int n = 0; n < kSize; ++n) {
      full[n].init(1);
      empty[n].init(readers);
    }
  }

  __device__ __forceinline__ ptx::Barrier& filled(uint32_t n) { return full[n % kSize]; }
  __device__ __forceinline__ void wait_until_full(uint32_t n) { filled(n).wait(n / kSize % 2); }
  __device__ __forceinline__ void wait_until_empty(uint32_t n) {
    empty[n % kSize].wait(~(n / kSize) % 2);
  }
  /// Keeps the work on `results` ahead of a following wgmma wait, which ptxas would move to the
  /// start of its basic block. Looking again at a buffer that the caller holds costs nothing and
  /// ends the block.
  template <class Tile>
  __device__ __forceinline__ void keep_ahead(Tile& results, uint32_t held) {
    wgmma::pin(results);
    wait_until_full(held);
  }
  /// For a whole warp, which counts as one reader.
  __device__ __forceinline__ void release(uint32_t n) {
    __syncwarp();
    if (lane() == 0) empty[n % kSize].arrive();
  }
};

struct StreamedSlot : StreamedSlotOf<uint16_t> {
  int head;
  int number;  ///< Its place among the slots of all samples and heads; -1 for a spare slot.
};

template <Side kSide, int kOwnedSlots, int kStepSlots, int kStages,
          int kConsumerWarps = kOwnedSlots>
class Feed {
 public:
  /// After the last item comes one whose sample is negative.
  struct Item : WorkItem {
    OwnedSlots<kSide, kOwnedSlots> owned;
    // For an item of keys. The walker has no registers to hold them.
    int heads_in_turn;  ///< So many heads take turns, as if they had one list.
    bool walks_back;
  };

  /// Every item has at least one. Slots that its list does not fill are spare: zeros, seen by none.
  struct Step {
    static constexpr uint32_t kEndsItem = 1U << 16;
    static constexpr uint32_t kEndsWork = 1U << 17;

    StreamedSlot slots[kStepSlots];
    uint32_t flags;  ///< The two above, and a bit for each owned slot that needs no mask.
    int sample;
  };

  BufferRing<1> owned_tiles;
  BufferRing<kStages> streamed_tiles[2];

  /// For the whole block.
  __device__ __forceinline__ void init() {
    if (threadIdx.x == 0) {
      owned_tiles.init(kConsumerWarps);
      for (auto& ring : streamed_tiles) ring.init(kConsumerWarps);
      item_ring_.init(1);
      step_ring_.init(2);
      ptx::fence_async_proxy();
    }
    __syncthreads();
  }

  /// A consumer may read an item once its owned tiles are there, and until it releases the next's.
  __device__ __forceinline__ const Item& item(uint32_t n) const { return items_[n % kItemsAhead]; }
  /// The same holds for a step and its streamed tiles.
  __device__ __forceinline__ const Step& step(uint32_t n) const { return steps_[n % kStepsAhead]; }

  /// What one consumer warp does to the scores of a step whose flags it has read.
  template <class V>
  __device__ __forceinline__ auto warp_part(const AttentionParams& params, const Item& item,
                                            uint32_t n, uint32_t flags, int slot,
                                            BiasBlock* bias = nullptr) const {
    const StreamedSlot* streamed = step(n).slots;
    return warp_step<V, 1, kStepSlots>(
        params, item.sample, item.owned, slot, streamed, (flags >> slot & 1) == 0,
        [&item, streamed](int column) {
          return kSide == Side::kQueries ? item.head : streamed[column].head;
        },
        bias);
  }

  /// A warp fetches the bias of its item's step n as soon as it is done with that of the step
  /// before, so it may have to wait for the walker.
  template <class V>
  __device__ __forceinline__ void fetch_bias(const AttentionParams& params, const Item& item,
                                             uint32_t n, int slot, BiasBlock* bias) {
    if constexpr (V::kTerms == Terms::kBias) {
      step_ring_.wait_until_full(n);
      warp_part<V>(params, item, n, 0, slot, bias).fetch_bias();
    }
  }

  /// The producer warpgroup's whole life. `load_owned(item, barrier)` and
  /// `load_streamed(which of the two, step, stage, barrier)` are called by a warp, and must arrive.
  template <class LoadOwned, class LoadStreamed>
  __device__ __forceinline__ void produce(const AttentionParams& params, const ItemOrder& order,
                                          const ItemQueue& queue, LoadOwned load_owned,
                                          LoadStreamed load_streamed) {
    const int role = __shfl_sync(ptx::kAllLanes, warp() % 4, 0);
    if (role == 3) {
      walk(params, order, queue);
    } else if (role == 2) {
      load_items(load_owned);
    } else {
      load_steps(role, load_streamed);
    }
  }

 private:
  static constexpr int kItemsAhead = 4;
  static constexpr int kStepsAhead = kStepSlots > 2 ? 16 : 32;
  static_assert(kStepsAhead > kLanes / kStepSlots + kStages + 2,
                "the walker writes 32 slots at once");

  template <class Load>
  __device__ __forceinline__ void load_items(Load load) {
    for (uint32_t n = 0;; ++n) {
      item_ring_.wait_until_full(n);
      owned_tiles.wait_until_empty(n);
      if (n >= 2) item_ring_.release(n - 2);
      if (item(n).sample < 0) {
        if (lane() == 0) owned_tiles.filled(n).arrive();
        return;
      }
      load(item(n), owned_tiles.filled(n));
    }
  }

  template <class Load>
  __device__ __forceinline__ void load_steps(int which, Load load) {
    for (uint32_t n = 0;; ++n) {
      step_ring_.wait_until_full(n);
      if ((step(n).flags & Step::kEndsWork) != 0) return;
      streamed_tiles[which].wait_until_empty(n);
      if (n > kStages) step_ring_.release(n - kStages - 1);
      load(which, step(n), n % kStages, streamed_tiles[which].filled(n));
    }
  }

  __device__ __forceinline__ void walk(const AttentionParams& params, const ItemOrder& order,
                                       const ItemQueue& queue) {
    uint32_t next_step = 0;
    int index = queue.first();
    for (uint32_t n = 0;; ++n) {
      Item& item = items_[n % kItemsAhead];
      item_ring_.wait_until_empty(n);
      if (lane() == 0) {
        item.sample = -1;
        if (index < order.num_items) static_cast<WorkItem&>(item) = order.assignment(index);
      }
      __syncwarp();
      if (item.sample < 0) {
        signal(item_ring_.filled(n));
        step_ring_.wait_until_empty(next_step);
        publish(next_step, Step::kEndsWork, 0);
        return;
      }
      if (kSide == Side::kKeys && lane() == 0) {
        item.heads_in_turn =
            order.interleaves_heads() ? params.heads.query_heads(kSide, item.head).size() : 1;
        item.walks_back = order.walks_back(index, item.part);
      }
      if (lane() < kOwnedSlots) item.owned.describe(params.mask, order.plan, item, lane());
      signal(item_ring_.filled(n));
      walk_lists(params, order.plan, item, next_step);
      index = queue.next();
    }
  }

  /// Packs the slots that the item sees into steps. A step is held back until a slot follows it,
  /// because it must say whether it is the last.
  __device__ __forceinline__ void walk_lists(const AttentionParams& params, const PlanView& plan,
                                             const Item& item, uint32_t& open_step) {
    constexpr int kTurn = WorkItem::kTurnSlots;
    const Mask& mask = params.mask;
    int filled = 0;
    step_ring_.wait_until_empty(open_step);
    const auto heads = [&] { return params.heads.query_heads(kSide, item.head); };
    const auto together = [&] { return kSide == Side::kKeys ? item.heads_in_turn : 1; };
#pragma unroll 1
    for (int head = heads().begin; head < heads().end; head += together()) {
      const int list = item.first_list + head - heads().begin;
      const int length = item.owned.list_length(mask, plan, list);
      const int turns = ceil_div(length, kTurn);
#pragma unroll 1
      for (int done = 0; done < item.share(turns * together() * kTurn); done += kLanes) {
        const int turn = item.in_list(done + lane()) / kTurn;
        const int n = (kSide == Side::kKeys && item.walks_back ? turns - 1 - turn / together()
                                                               : turn / together()) *
                          kTurn +
                      lane() % kTurn;
        const ListEntry entry =
            n >= 0 && n < length ? item.owned.list_entry(mask, plan, list, n) : ListEntry{};
        const StreamedSlot slot = describe(params, item, head + turn % together(), entry);
        const uint32_t kept = __ballot_sync(ptx::kAllLanes, slot.seen_by != 0);
        const int place = filled + __popc(kept & ((1U << lane()) - 1));
        filled += __popc(kept);
        for (int ahead = 1; ahead * kStepSlots < filled; ++ahead) {
          step_ring_.wait_until_empty(open_step + ahead);
        }
        if (slot.seen_by != 0) {
          steps_[(open_step + place / kStepSlots) % kStepsAhead].slots[place % kStepSlots] = slot;
        }
        for (; filled > kStepSlots; filled -= kStepSlots) publish(open_step++, 0, item.sample);
      }
    }
    if (lane() >= filled && lane() < kStepSlots) {
      // Before the tensor's first token, where TMA gives zeros.
      steps_[open_step % kStepsAhead].slots[lane()] = {
          {(lane() - kStepSlots) * kSlotTokens}, 0, -1};
    }
    publish(open_step++, Step::kEndsItem, item.sample);
  }

  __device__ __forceinline__ static StreamedSlot describe(const AttentionParams& params,
                                                          const Item& item, int query_head,
                                                          ListEntry entry) {
    const auto slot = item.owned.template classify<uint16_t>(params.mask, item.sample, entry);
    if (kSide == Side::kQueries) return {slot, params.heads.kv_head(query_head), 0};
    const Tokens& queries = params.mask.queries;
    const int first = (item.sample * params.heads.count + query_head) * queries.num_slots();
    return {slot, query_head, first + queries.slot_number(entry.slot)};
  }

  __device__ __forceinline__ void publish(uint32_t n, uint32_t flags, int sample) {
    Step& step = steps_[n % kStepsAhead];
    __syncwarp();
    flags |= __reduce_and_sync(ptx::kAllLanes, step.slots[lane() % kStepSlots].fully_seen_by);
    if (lane() != 0) return;
    step.flags = flags;
    step.sample = sample;
    step_ring_.filled(n).arrive();
  }

  __device__ __forceinline__ static void signal(ptx::Barrier& barrier) {
    __syncwarp();
    if (lane() == 0) barrier.arrive();
  }

  BufferRing<kItemsAhead> item_ring_;
  BufferRing<kStepsAhead> step_ring_;
  Item items_[kItemsAhead];
  Step steps_[kStepsAhead];
};

/// The consumers start their products in turn, so that one's work on scores runs beside another's
/// products.
template <int kConsumers>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if (kConsumers > 1) ptx::sync_named(1 + consumer_, 2 * kGroupThreads);
  }
  __device__ __forceinline__ void pass() const {
    if (kConsumers > 1)
      ptx::arrive_named(consumer_ + 1 == kConsumers ? 1 : consumer_ + 2, 2 * kGroupThreads);
  }

 private:
  int consumer_;
};

/// The streamed tiles of a pass that owns queries.
enum KeysOrValues { kK, kV };

/// The shared memory into which each warp fetches its step's bias.
template <class V, int kStepSlots, bool kExists = V::kTerms == Terms::kBias>
struct BiasBuffer {
  __device__ __forceinline__ BiasBlock* of(int /*slot*/) { return nullptr; }
};

template <class V, int kStepSlots>
struct BiasBuffer<V, kStepSlots, true> {
  BiasBlock blocks[V::kOwnedSlots][kStepSlots];

  __device__ __forceinline__ BiasBlock* of(int slot) { return blocks[slot]; }
};

/// Arrives once for a warp that is about to start copies of so many bytes.
__device__ __forceinline__ void expect_bytes(ptx::Barrier& barrier, int bytes) {
  if (lane() == 0) barrier.arrive_and_expect(bytes);
  __syncwarp();
}

/// Starts loading one of the two streamed tiles of a pass that owns queries.
template <class Keys, class Values, class Step>
__device__ __forceinline__ void load_key_or_value(int which, Keys& k, Values& v,
                                                  const TensorMaps (&maps)[2],
                                                  ptx::Barrier& barrier, const Step& step) {
  const auto load = [&](auto& tile) {
    expect_bytes(barrier, sizeof tile);
    tile.load_streamed(maps[which], barrier, step);
  };
  if constexpr (std::is_same_v<Keys, Values>) {
    load(which == kK ? k : v);
  } else {
    which == kK ? load(k) : load(v);
  }
}

}  // namespace seqweave::kernels::sm90
