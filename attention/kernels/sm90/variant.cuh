// From run-time parameters to a compiled Hopper kernel.
#pragma once

#include <algorithm>

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/sm90/feed.cuh"
#include "attention/kernels/sm90/room.h"
#include "attention/kernels/sm90/scratch.cuh"
#include "attention/kernels/status.h"

namespace seqweave::kernels::sm90 {

template <class ElementType, Pass kPass, int kHeadDim, Terms kItsTerms,
          int kSlots = wide_slots(kPass, kHeadDim, kItsTerms)>
struct Variant {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kValueDim = padded_value_dim(kHeadDim);
  static constexpr int kOwnedSlots = kSlots;
  static constexpr Terms kTerms = kItsTerms;
  static constexpr bool kPlain = kItsTerms == Terms::kPlain;

  static constexpr int kConsumers = consumer_warps(kPass, kDim, kSlots) / kGroupSlots;
  static constexpr bool kNarrow = kConsumers == 1;
  /// For an item's own rows. Narrow items wait for memory, so L2 is better spent on streamed tiles.
  static constexpr ptx::Evict kEvict = kNarrow ? ptx::Evict::kFirst : ptx::Evict::kNormally;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  static constexpr int kBlocksPerSm = blocks_per_sm(kConsumers * kGroupSlots);
  /// ptxas keeps 32 of a consumer's registers from wgmma, and these passes need 208 for it.
  static constexpr bool kIsCrowded = kPlain && kPass != Pass::kForward && kDim > 128;
  // Over an SM's warpgroups these add up to at most 512.
  static constexpr int kProducerRegisters = kConsumers != 2 ? 32 : (kIsCrowded ? 24 : 40);
  static constexpr int kConsumerRegisters =
      kConsumers != 2 ? (kNarrow ? 224 : 160) : (kIsCrowded ? 240 : 232);
};

/// How a pass divides its work, which is as coarsely as registers and shared memory allow.
struct Tiling {
  int step_slots;
  int stages;
  int held_columns;  ///< Of an owned tile.
};

/// Returns `launch(Variant<...>{})` for the variant that serves `params` and `plan`, among those
/// of one form.
template <Pass kPass, Form kForm = Form::kUsual, class Launch>
cudaError_t with_variant(const AttentionParams& params, const PlanView& plan, Launch launch) {
  return with_element(params, [&]<class E>(E) {
    cudaError_t status = cudaErrorInvalidValue;
    const auto offer = [&]<class V>(V variant) {
      if constexpr (form_of(kPass, V::kDim, V::kOwnedSlots) == kForm) {
        if (V::kDim == padded_head_dim(params) && V::kTerms == params.terms() &&
            V::kOwnedSlots == plan.owned_slots) {
          status = launch(variant);
        }
      }
    };
    // Each line costs seconds of compilation, for two types and three passes.
    offer(Variant<E, kPass, 64, Terms::kPlain>{});
    offer(Variant<E, kPass, 64, Terms::kPlain, kNarrowSlots>{});
    offer(Variant<E, kPass, 64, Terms::kGeneral>{});
    offer(Variant<E, kPass, 64, Terms::kBias>{});
    offer(Variant<E, kPass, 128, Terms::kPlain>{});
    offer(Variant<E, kPass, 128, Terms::kPlain, kNarrowSlots>{});
    offer(Variant<E, kPass, 128, Terms::kGeneral>{});
    offer(Variant<E, kPass, 128, Terms::kBias>{});
    offer(Variant<E, kPass, 192, Terms::kPlain>{});
    if constexpr (kPass == Pass::kKeyValueGradient) {
      offer(Variant<E, kPass, 192, Terms::kPlain, kNarrowSlots>{});
    }
    offer(Variant<E, kPass, 256, Terms::kPlain>{});
    offer(Variant<E, kPass, 256, Terms::kGeneral>{});
    offer(Variant<E, kPass, 512, Terms::kPlain>{});
    return status;
  });
}

/// Every main kernel. `Block` is its shared memory, with a function for each of the two roles.
template <class V, class Block, class Arguments>
__global__ __launch_bounds__(V::kThreads, V::kBlocksPerSm) void persistent_kernel(
    const __grid_constant__ Arguments arguments) {
  Block& block = shared_memory<Block>();
  block.pipe.init();
  if (threadIdx.x < kGroupThreads) {
    ptx::lower_register_limit<V::kProducerRegisters>();
    block.produce(arguments);
  } else {
    ptx::raise_register_limit<V::kConsumerRegisters>();
    // Through a shuffle, so that the compiler knows that the warp's lanes agree on their slot.
    block.consume(arguments, __shfl_sync(ptx::kAllLanes, warp() - kGroupSlots, 0));
  }
}

/// Starts as many blocks as run at once.
template <class V, class Block, class Arguments>
cudaError_t launch_persistent(Arguments arguments, const Work& work, void* scratch,
                              const Streams& streams) {
  static_assert(V::kBlocksPerSm * (sizeof(Block) + 1024) <= 228 * 1024);
  if (work.order.num_items > INT_MAX / 2) return cudaErrorInvalidConfiguration;
  const auto start = [&](int blocks, cudaStream_t stream) {
    return launch(persistent_kernel<V, Block, Arguments>, {blocks, V::kThreads, sizeof(Block)},
                  stream, arguments);
  };
  // Blocks spread over all multiprocessors before any gets a second.
  const int room = arguments.params.multiprocessors - streams.late_multiprocessors;
  const int early = streams.late_multiprocessors > 0 ? std::min(work.blocks, room) : work.blocks;
  arguments.order = work.order;
  arguments.scratch = work.scratch(scratch, early);
  if (arguments.scratch.queue.taken != nullptr) {
    SEQWEAVE_TRY(cudaMemsetAsync(scratch, 0, work.counter_bytes(), streams.main));
  }
  if (streams.late_multiprocessors == 0) return start(early, streams.main);

  SEQWEAVE_TRY(make_room(streams));
  SEQWEAVE_TRY(start(early, streams.main));
  arguments.scratch.queue.is_late = true;
  SEQWEAVE_TRY(start(work.blocks - early, streams.late));
  return wait_for_stream(streams.main, streams.late);
}

}  // namespace seqweave::kernels::sm90
