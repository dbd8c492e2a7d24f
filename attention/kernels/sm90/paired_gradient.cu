// A pass of backward for wide heads. Both consumer warpgroups own the same 64 rows. The first turns
// q . k into weights, and the second turns dout . v into the scores' gradients, with factors that
// the first hands over. The first then sums dv and the second dk. At head dim 512 a launch gives
// only one of dq, dk and dv, and each sums half of it.
#include "attention/kernels/sm90/backward.cuh"

namespace seqweave::kernels::sm90 {
namespace {

/// The consumers, and the tensors whose product each begins with: q and k, or dout and v.
enum Role { kScores, kGrad };
/// The named barriers below them belong to `Turns`.
enum Handover { kFactors = 3, kGradScores };

struct PairedArguments : BackwardCall {
  TensorMaps owned[2], streamed[2];
  bool is_for_grad_v;  ///< If a launch gives only one gradient.
  ItemOrder order;
  Scratch scratch;
};

__host__ __device__ const TensorView& operand(const BackwardCall& call, Side side, Role role) {
  if (side == Side::kKeys) return role == kScores ? call.params.k : call.params.v;
  return role == kScores ? call.params.q : call.grads.grad_out;
}

template <class V, Side kSide>
constexpr Tiling tiling() {
  if (V::kDim == 192) return {6, 2, 192};
  if (V::kDim == 256) return V::kPlain ? Tiling{4, 2, 128} : Tiling{3, 2, 0};
  return {2, 2, kSide == Side::kKeys ? 256 : 192};
}

template <class V, Side kSide>
struct PairedBlock {
  using Element = typename V::Element;
  static constexpr bool kOwnsKeys = kSide == Side::kKeys;
  static constexpr bool kSumsHalves = V::kDim > kMaxResultColumns;
  static constexpr Tiling kTiling = tiling<V, kSide>();
  static constexpr int kStepSlots = kTiling.step_slots;
  static constexpr int kStages = kTiling.stages;
  using Pipe = Feed<kSide, kGroupSlots, kStepSlots, kStages, 2 * kGroupSlots>;
  using Scores = RegisterTile<1, kStepSlots>;
  using Rounded = Weights<Element, 1, kStepSlots>;

  __host__ __device__ static constexpr int dim(Role role) {
    return role == kScores ? V::kDim : V::kValueDim;
  }

  OwnedTile<kGroupSlots, dim(kScores), lesser(dim(kScores), kTiling.held_columns)> owned_for_scores;
  OwnedTile<kGroupSlots, dim(kGrad), lesser(dim(kGrad), kTiling.held_columns)> owned_for_grad;
  Tile<kStepSlots, dim(kScores)> streamed_for_scores[kStages];
  Tile<kStepSlots, dim(kGrad)> streamed_for_grad[kStages];
  /// A lane of one consumer and the same lane of the other take turns with their part of it.
  float4 handover[kGroupSlots][2 * kStepSlots][kLanes];
  SlotStatistics statistics[kOwnsKeys ? kStages * kStepSlots : kGroupSlots];
  Pipe pipe;

  __device__ __forceinline__ void produce(const PairedArguments& arguments) {
    pipe.produce(
        arguments.params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof owned_for_scores + sizeof owned_for_grad +
                                    (kOwnsKeys ? 0 : sizeof statistics));
          owned_for_scores.load(arguments.owned[kScores], barrier, item);
          owned_for_grad.load(arguments.owned[kGrad], barrier, item);
          if constexpr (!kOwnsKeys) load_owned_statistics(statistics, arguments, barrier, item);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          if (which == kGrad) {
            expect_bytes(barrier, sizeof streamed_for_grad[0]);
            return streamed_for_grad[stage].load_streamed(arguments.streamed[kGrad], barrier, step);
          }
          expect_bytes(barrier, sizeof streamed_for_scores[0] +
                                    (kOwnsKeys ? sizeof statistics / kStages : 0));
          streamed_for_scores[stage].load_streamed(arguments.streamed[kScores], barrier, step);
          if constexpr (kOwnsKeys) {
            load_streamed_statistics(statistics + stage * kStepSlots, arguments, barrier, step);
          }
        });
  }

  __device__ __forceinline__ void consume(const PairedArguments& arguments, int warp) {
    if (warp < kGroupSlots) {
      play<kScores>(arguments, warp, owned_for_scores, streamed_for_scores);
    } else {
      play<kGrad>(arguments, warp - kGroupSlots, owned_for_grad, streamed_for_grad);
    }
  }

 private:
  template <Role kRole, class Owned, class Streamed>
  __device__ __forceinline__ void play(const PairedArguments& arguments, int slot,
                                       const Owned& owned, const Streamed* streamed) {
    const AttentionParams& params = arguments.params;
    const bool sums_grad_v =
        kOwnsKeys && (kSumsHalves ? arguments.is_for_grad_v : kRole == kScores);
    const Role summed = sums_grad_v ? kGrad : kScores;  // The tile that the second product reads.
    constexpr int kColumns =
        kSumsHalves ? kMaxResultColumns : dim(kRole == kScores ? kGrad : kScores);
    constexpr int kFirstColumn = kSumsHalves ? kRole * kColumns : 0;
    const Turns<2> turns(kRole);
    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) return;
      const typename Owned::Operand rows(owned, operand(arguments, kSide, kRole), item, slot);
      RowStatistics own[2];
      if constexpr (!kOwnsKeys) statistics[slot].of_rows(own);
      if (Owned::kIsFreeAtOnce) pipe.owned_tiles.release(items);

      RegisterTile<1, kColumns / 16> sum;
      bool ends_item;
#pragma unroll 1
      do {
        const int stage = n % kStages;
        Scores products;
        pipe.streamed_tiles[kRole].wait_until_full(n);
        const uint32_t flags = pipe.step(n).flags;
        ends_item = (flags & Pipe::Step::kEndsItem) != 0;
        turns.wait();
        if (kRole == kGrad && sums_grad_v) {
          // It has no use for dout . v, and without dropout the factors are the weights.
          static_assert(V::kPlain || !kSumsHalves);
          turns.pass();
          pipe.streamed_tiles[kScores].wait_until_full(n);
          products = receive(slot, kFactors);
        } else {
          wgmma::start<Element, dim(kRole) / 16>(products, false, rows,
                                                 streamed[stage].by_columns());
          turns.pass();
          pipe.streamed_tiles[1 - kRole].wait_until_full(n);
          auto part = pipe.template warp_part<V>(params, item, n, flags, slot);
          if (kRole == kScores) part.draw();
          const auto queries = [&](int m, int column, int i) {
            if constexpr (kOwnsKeys) {
              return ColumnStatistics<kStepSlots, false>(statistics + stage * kStepSlots)(m, column,
                                                                                          i);
            } else {
              return own[Fragment::half(i)];
            }
          };
          wgmma::finish<0>(products);
          if constexpr (kRole == kScores) {
            hand_over(part.weigh_again(products, queries), slot, kFactors);
          } else {
            part.apply_factors(products, receive(slot, kFactors), queries);
            if (kSumsHalves) hand_over(products, slot, kGradScores);
          }
        }
        if (!Owned::kIsFreeAtOnce && ends_item) pipe.owned_tiles.release(items);
        pipe.streamed_tiles[1 - summed].release(n);
        if (kRole == kScores && !sums_grad_v) products = receive(slot, kGradScores);
        const Rounded terms(products);

        turns.wait();
        constexpr int kFirstPanel = kFirstColumn / kPanelColumns;
        wgmma::start<Element, kStepSlots>(sum, true, terms,
                                          sums_grad_v
                                              ? streamed_for_grad[stage].by_rows(kFirstPanel)
                                              : streamed_for_scores[stage].by_rows(kFirstPanel));
        turns.pass();
        wgmma::finish<0>(sum);
        pipe.streamed_tiles[summed].release(n++);
      } while (!ends_item);

      const int warp = kRole * kGroupSlots + slot;
      if (item.num_parts > 1 && !Partials(arguments.scratch, item, warp).sum(sum)) continue;
      sum.scale(sums_grad_v ? params.dropout.keep_scale : params.scale);
      const GradientParams& grads = arguments.grads;
      store_gradient<Element>(
          sum.at[0], sums_grad_v ? grads.grad_v : (kOwnsKeys ? grads.grad_k : grads.grad_q),
          item.sample, item.head, item.owned.slots[slot], kFirstColumn);
    }
  }

  __device__ __forceinline__ void hand_over(const Scores& values, int slot, Handover barrier) {
#pragma unroll
    for (int n = 0; n < 2 * kStepSlots; ++n) handover[slot][n][lane()] = values.vector(n);
    ptx::arrive_named(barrier, 2 * kGroupThreads);
  }

  __device__ __forceinline__ Scores receive(int slot, Handover barrier) const {
    ptx::sync_named(barrier, 2 * kGroupThreads);
    Scores values;
#pragma unroll
    for (int n = 0; n < 2 * kStepSlots; ++n) values.set_vector(n, handover[slot][n][lane()]);
    return values;
  }
};

template <Pass kPass>
cudaError_t run(const BackwardCall& call, const PlanView& plan, void* scratch,
                const Streams& streams) {
  constexpr Side kSide = owned_side(kPass);
  const AttentionParams& params = call.params;
  PairedArguments arguments{call};
  const Work work(params, plan, kPass);
  for (const Role role : {kScores, kGrad}) {
    SEQWEAVE_TRY(
        make_tensor_maps(arguments.owned[role], operand(call, kSide, role), params, kSide));
    SEQWEAVE_TRY(make_tensor_maps(arguments.streamed[role], operand(call, other(kSide), role),
                                  params, other(kSide)));
  }
  return with_variant<kPass, Form::kPaired>(params, plan, [&](auto variant) {
    using V = decltype(variant);
    using Block = PairedBlock<V, kSide>;
    if (Block::kOwnsKeys && Block::kSumsHalves) {
      SEQWEAVE_TRY(launch_persistent<V, Block>(arguments, work, scratch, streams));
      arguments.is_for_grad_v = true;
    }
    return launch_persistent<V, Block>(arguments, work, scratch, streams);
  });
}

}  // namespace

cudaError_t paired_gradient(Pass pass, const BackwardCall& call, const PlanView& plan,
                            void* scratch, const Streams& streams) {
  return pass == Pass::kQueryGradient ? run<Pass::kQueryGradient>(call, plan, scratch, streams)
                                      : run<Pass::kKeyValueGradient>(call, plan, scratch, streams);
}

}  // namespace seqweave::kernels::sm90
