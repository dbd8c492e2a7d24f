// out = softmax(q k') v from quantised operands, with the items and steps of forward.cu.
#include "attention/kernels/sm90/eight_bit.h"
#include "attention/kernels/sm90/eight_bit_softmax.cuh"
#include "attention/kernels/sm90/eight_bit_wgmma.cuh"
#include "attention/kernels/sm90/forward_result.cuh"
#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {
namespace {

struct EightBitArguments {
  AttentionParams params;
  QuantisedOperands operands;
  ItemOrder order;
  Scratch scratch;
};

/// As `Tokens::slot_number`, for a slot that is not spare.
__device__ __forceinline__ int number_of(const Tokens& keys, const StreamedSlot& slot) {
  // Two runs may share a slot's positions, but not its tokens.
  const int token = slot.token + __ffs(slot.rows) - 1;
  int run = keys.num_runs - 1;
  while (token < keys.first_token[run]) --run;
  return keys.slot_number({run, slot.position / kSlotTokens});
}

/// Lane l passes the number of a tile's slot l. For each run of consecutive slots, the lane of the
/// first gets its length. All others get 0.
template <int kSlots>
__device__ __forceinline__ int run_length(int number) {
  const bool follows = __shfl_up_sync(ptx::kAllLanes, number, 1) + 1 == number && lane() < kSlots;
  const uint32_t followers = __ballot_sync(ptx::kAllLanes, follows);
  return follows || lane() >= kSlots ? 0 : __ffs(~(followers >> lane() >> 1));
}

template <class T, int kSlots, int kSlotSize>
__device__ __forceinline__ void load_run(T (&tile)[kSlots][kSlotSize], const T* slots,
                                         int64_t index, int length, ptx::Barrier& barrier) {
  if (length > 0)
    ptx::load_bytes(tile[lane()], slots + index * kSlotSize, length * sizeof tile[0], barrier);
}

template <class V>
struct EightBitBlock {
  static constexpr int kDim = V::kDim;
  static constexpr int kStages = V::kNarrow && kDim == 128 ? 2 : 4;
  /// Whether there are registers for a step's scores beside the product of the step before.
  static constexpr bool kOverlaps = V::kConsumers == 2 || (V::kNarrow && kDim == 64);
  static constexpr int kStepKeys = kStepSlots * kSlotTokens;
  using Pipe = Feed<Side::kQueries, V::kOwnedSlots, kStepSlots, kStages>;
  using Rows = wgmma::CoreOperand<kCoreBytes, kCoreRows * kDim>;
  using Columns = wgmma::CoreOperand<kSlotTokens * value_rows(kDim), kCoreBytes>;
  using Softmax = TwoLevelSoftmax<kDim / 16>;

  alignas(kCoreBytes) uint8_t q[V::kOwnedSlots][kSlotTokens * kDim];
  uint8_t k[kStages][kStepSlots][kSlotTokens * kDim];
  uint8_t v[kStages][kStepSlots][kSlotTokens * value_rows(kDim)];
  float key_scales[kStages][kStepSlots][kSlotTokens];
  uint32_t full_core[kLanes];  ///< For the scores' bias.
  Pipe pipe;

  __device__ __forceinline__ void produce(const EightBitArguments& arguments) {
    const AttentionParams& params = arguments.params;
    const QuantisedOperands& operands = arguments.operands;
    pipe.produce(
        params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          const int held = item.owned.numbers[lane() % V::kOwnedSlots];
          const int number = held < 0 ? operands.query_slots - 1 : held;
          const int64_t index = operands.first_query_slot(params, item.sample, item.head) + number;
          full_core[lane()] = ~0U;
          ptx::fence_async_proxy();
          __syncwarp();
          expect_bytes(barrier, sizeof q);
          load_run(q, operands.q, index, run_length<V::kOwnedSlots>(number), barrier);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          const StreamedSlot& slot = step.slots[lane() % kStepSlots];
          const int number =
              slot.rows == 0 ? operands.key_slots - 1 : number_of(params.mask.keys, slot);
          const int length = run_length<kStepSlots>(number);
          const int64_t index = operands.first_key_slot(step.sample, slot.head) + number;
          if (which == kK) {
            expect_bytes(barrier, sizeof k[0] + sizeof key_scales[0]);
            load_run(k[stage], operands.k, index, length, barrier);
            load_run(key_scales[stage], operands.key_scales, index, length, barrier);
          } else {
            expect_bytes(barrier, sizeof v[0]);
            load_run(v[stage], operands.v, index, length, barrier);
          }
        });
  }

  /// Four for each slot: those of the keys whose scores a lane of each quad holds.
  __device__ __forceinline__ const float4* scales_of_step(uint32_t n) const {
    return reinterpret_cast<const float4*>(key_scales[n % kStages]);
  }

  /// What a warp must know of a step before it looks at the scores.
  struct Outline {
    uint32_t flags;
    float key_scale;
    /// Whether the warpgroup needs no mask, and all of each lane's keys have its `key_scale`. The
    /// softmax can then take the integers as they are.
    bool is_plain;

    __device__ __forceinline__ bool goes_on() const { return (flags & Pipe::Step::kEndsItem) == 0; }
  };

  __device__ __forceinline__ Outline outline(uint32_t n, int slot) const {
    const uint32_t flags = pipe.step(n).flags;
    const float scale = scales_of_step(n)[lane() % 4].x;
    const float4 four = scales_of_step(n)[lane()];
    const bool is_shared =
        (four.x == scale) & (four.y == scale) & (four.z == scale) & (four.w == scale);
    const bool is_whole = (~flags >> (slot - slot % kGroupSlots) & 0xf) == 0;
    return {flags, scale, __all_sync(ptx::kAllLanes, is_shared & is_whole) != 0};
  }

  /// They lack a factor of 2^22.
  __device__ __forceinline__ RegisterTile<1, kStepSlots> scaled(const wgmma::IntegerTile& products,
                                                                uint32_t n) const {
    RegisterTile<1, kStepSlots> scores;
    scores.for_each([&](float& score, int, int column, int i) {
      const float4 four = scales_of_step(n)[4 * column + lane() % 4];
      const float scales[] = {four.x, four.y, four.z, four.w};
      constexpr float kBias = wgmma::IntegerTile::kBias * 0x1p-22F;
      score =
          wgmma::scale_integer(products.at[0][column].x[i], 1, -kBias) * scales[i / 4 * 2 + i % 2];
    });
    return scores;
  }

  /// Gives back a step's keys and values in one instruction, which needs no branch.
  __device__ __forceinline__ void release_if(bool is_done, uint32_t n) {
    __syncwarp();
    if (is_done & (lane() < 2)) pipe.streamed_tiles[lane()].empty[n % kStages].arrive();
  }

  __device__ __forceinline__ void consume(const EightBitArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    const QuantisedOperands& operands = arguments.operands;
    const Turns<kOverlaps ? V::kConsumers : 1> turns(slot / kGroupSlots);

    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items, ++n) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) return;
      const auto query = [&](int half) -> const QueryScale& {
        const int64_t index = operands.first_query_slot(params, item.sample, item.head) +
                              max(item.owned.numbers[slot], 0);
        const int row = half * 8 + ptx::fresh_thread_index() % kLanes / 4;
        return operands.query_scales[index * kSlotTokens + row];
      };

      Softmax softmax(query(0).scale, query(1).scale);
      wgmma::IntegerTile scores;
      wgmma::SummedTile<kDim / 16> product;
      Outline step;
      bool goes_on;
      const auto await_keys = [&] { pipe.streamed_tiles[kK].wait_until_full(n); };
      const auto start_scores = [&] {
        wgmma::start_bytes<kDim>(scores, Rows(q[slot - slot % kGroupSlots]), Rows(k[n % kStages]),
                                 full_core);
      };
      const auto await_scores = [&] {
        pipe.streamed_tiles[kV].wait_until_full(n);
        wgmma::finish<0>(scores);
      };
      const auto open_step = [&] {
        await_keys();
        start_scores();
        step = outline(n, slot);
      };

      // From one step's scores to the next's. ptxas serialises all products if one is under way
      // where branches part or join, so the last step has its own scores computed once more.
      const auto advance = [&](const auto& of_step, float key_scale) {
        const Columns values(v[n % kStages]);
        goes_on = step.goes_on();
        n += goes_on;
        turns.wait();
        softmax.look_at(of_step, key_scale);
        uint32_t weights[kStepSlots / 2][4];
        const auto weigh = [&](int part) { softmax.weigh(of_step, 2 * part, weights[part]); };
        if constexpr (kOverlaps) {
          // A warp's latencies, not the tensor cores, bound the speed. So all that can be done
          // early is done between the weights, or while the next scores are under way.
          wgmma::for_each_step<kStepKeys>([&]<int kPart>(wgmma::DepthStep<kPart>) {
            weigh(kPart);
            // Here the wait also keeps ptxas from putting off the products.
            if (kPart == 1) await_keys();
            wgmma::start_step<kPart>(product, weights[kPart], values);
            if (kPart == 1) turns.pass();
          });
          start_scores();
        } else {
          wgmma::for_each_step<kStepKeys>(weigh);
          wgmma::pin(weights);
          wgmma::for_each_step<kStepKeys>([&]<int kPart>(wgmma::DepthStep<kPart>) {
            wgmma::start_step<kPart>(product, weights[kPart], values);
          });
        }
        softmax.make_room();
        wgmma::finish<kOverlaps ? 1 : 0>(product);
        release_if(goes_on, n - 1);
        if constexpr (kOverlaps) step = outline(n, slot);
        softmax.add(product);
        wgmma::pin(softmax.out);
        if constexpr (!kOverlaps) open_step();
        await_scores();
      };

      open_step();
      await_scores();
#pragma unroll 1
      do {
        if (step.is_plain) {
#pragma unroll 1
          do {
            advance(scores, step.key_scale);
          } while (goes_on & step.is_plain);
        } else {
          auto floats = scaled(scores, n);
          if ((step.flags >> slot & 1) == 0)
            item.owned.hide(floats, params.mask, item.sample, slot, pipe.step(n).slots);
          advance(floats, 0x1p22F);
        }
      } while (goes_on);
      pipe.owned_tiles.release(items);
      release_if(true, n);

      LogSumExp<1> lse = softmax.finish({query(0).offset, query(1).offset});
      const float* value_scales =
          operands.value_scales +
          (item.sample * operands.kv_heads + params.heads.kv_head(item.head)) * kDim;
      softmax.out.for_each([&](float& value, int, int column, int i) {
        value *= __ldg(value_scales + 16 * column + Fragment::column(i));
      });
      deliver(softmax.out, lse, params, arguments.scratch, item, slot, false, params.dtype);
    }
  }
};

/// One variant serves both types of q, k and v.
template <int kDim, int kSlots>
cudaError_t attend(const EightBitArguments& arguments, const PlanView& plan, void* scratch,
                   const Streams& streams) {
  using V = Variant<uint8_t, Pass::kForward, kDim, Terms::kPlain, kSlots>;
  if (plan.owned_slots != kSlots) return cudaErrorInvalidValue;
  return launch_persistent<V, EightBitBlock<V>>(
      arguments, Work(arguments.params, plan, Pass::kForward), scratch, streams);
}

}  // namespace

size_t eight_bit_workspace_bytes(const AttentionParams& params, const PlanView& plan) {
  return QuantisedOperands::in(nullptr, params).bytes + forward_workspace_bytes(params, plan);
}

cudaError_t eight_bit_forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                              const Streams& streams) {
  const int dim = padded_head_dim(params);
  if (params.terms() != Terms::kPlain || dim > 128) return cudaErrorInvalidValue;
  const EightBitArguments arguments{params, QuantisedOperands::in(workspace, params)};
  SEQWEAVE_TRY(quantise(params, arguments.operands, streams.main));
  void* scratch = static_cast<char*>(workspace) + arguments.operands.bytes;
  const auto at_dim = [&]<int kDim>() {
    constexpr int kWideSlots = wide_slots(Pass::kForward, kDim, Terms::kPlain);
    return plan.owned_slots == kNarrowSlots
               ? attend<kDim, kNarrowSlots>(arguments, plan, scratch, streams)
               : attend<kDim, kWideSlots>(arguments, plan, scratch, streams);
  };
  return dim == 64 ? at_dim.operator()<64>() : at_dim.operator()<128>();
}

}  // namespace seqweave::kernels::sm90
