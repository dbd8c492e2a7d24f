// dq = ds k, in a pass of its own. Each consumer warpgroup owns 64 queries, and all stream the same
// keys.
#include "attention/kernels/sm90/backward.cuh"

namespace seqweave::kernels::sm90 {
namespace {

struct QueryGradientArguments : BackwardCall {
  TensorMaps q, grad_out, kv[2];
  ItemOrder order;
  Scratch scratch;
};

/// The held columns are those of q, and as many of dout.
template <class V>
constexpr Tiling tiling() {
  if (V::kDim == 256) return V::kPlain ? Tiling{3, 2, 64} : Tiling{2, 2, 0};
  if (V::kDim == 192) return {4, 3, 0};
  const int step_slots = V::kDim == 64 && !V::kNarrow && V::kPlain ? 8 : 4;
  // Where the product for dq has the shape of the one for dout . v, ptxas 13.0 gives both the same
  // registers for their left operands, and so overwrites a held dout.
  return {step_slots, V::kNarrow && V::kDim == 128 ? 2 : 4,
          step_slots * kSlotTokens != V::kDim ? V::kDim : 0};
}

template <class V>
struct QueryGradientBlock {
  using Element = typename V::Element;
  static constexpr int kDim = V::kDim;
  static constexpr Tiling kTiling = tiling<V>();
  static constexpr int kStepSlots = kTiling.step_slots;
  static constexpr int kStages = kTiling.stages;
  using Pipe = Feed<Side::kQueries, V::kOwnedSlots, kStepSlots, kStages>;
  using Queries = OwnedTile<V::kOwnedSlots, kDim, kTiling.held_columns>;
  using GradOut = OwnedTile<V::kOwnedSlots, V::kValueDim, kTiling.held_columns>;
  static constexpr bool kHolds = Queries::kIsFreeAtOnce;

  Queries q;
  GradOut grad_out;
  Tile<kStepSlots, kDim> keys[kStages];
  Tile<kStepSlots, V::kValueDim> values[kStages];
  BiasBuffer<V, kStepSlots> bias;
  SlotStatistics statistics[V::kOwnedSlots];
  Pipe pipe;

  __device__ __forceinline__ void produce(const QueryGradientArguments& arguments) {
    pipe.produce(
        arguments.params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof q + sizeof grad_out + sizeof statistics);
          q.template load<V::kEvict>(arguments.q, barrier, item);
          grad_out.template load<V::kEvict>(arguments.grad_out, barrier, item);
          load_owned_statistics(statistics, arguments, barrier, item);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          load_key_or_value(which, keys[stage], values[stage], arguments.kv, barrier, step);
        });
  }

  __device__ __forceinline__ void consume(const QueryGradientArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    const Turns<V::kConsumers> turns(slot / kGroupSlots);
    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) return;
      pipe.template fetch_bias<V>(params, item, n, slot, bias.of(slot));
      const typename Queries::Operand own_q(q, params.q, item, slot);
      const typename GradOut::Operand own_grad_out(grad_out, arguments.grads.grad_out, item, slot);
      RowStatistics rows[2];
      statistics[slot].of_rows(rows);
      if (kHolds) pipe.owned_tiles.release(items);

      RegisterTile<1, kDim / 16> grad_q;
      bool ends_item;
#pragma unroll 1
      do {
        const auto& k = keys[n % kStages];
        RegisterTile<1, kStepSlots> scores, grad;
        pipe.streamed_tiles[kK].wait_until_full(n);
        turns.wait();
        wgmma::start<Element, kDim / 16>(scores, false, own_q, k.by_columns());
        turns.pass();
        pipe.streamed_tiles[kV].wait_until_full(n);
        wgmma::start<Element, V::kValueDim / 16>(grad, false, own_grad_out,
                                                 values[n % kStages].by_columns());
        const uint32_t flags = pipe.step(n).flags;
        ends_item = (flags & Pipe::Step::kEndsItem) != 0;
        auto part = pipe.template warp_part<V>(params, item, n, flags, slot, bias.of(slot));
        part.draw();

        wgmma::finish<1>(scores);
        part.differentiate(
            scores, grad, [&](int, int, int i) { return rows[Fragment::half(i)]; },
            [&] {
              pipe.streamed_tiles[kK].keep_ahead(scores, n);
              wgmma::finish<0>(grad);
              pipe.streamed_tiles[kV].release(n);
              if (!kHolds && ends_item) pipe.owned_tiles.release(items);
            });
        const Weights<Element, 1, kStepSlots> grad_scores(grad);
        wgmma::start<Element, kStepSlots>(grad_q, true, grad_scores, k.by_rows());
        if (!ends_item) pipe.template fetch_bias<V>(params, item, n + 1, slot, bias.of(slot));
        wgmma::finish<0>(grad_q);
        pipe.streamed_tiles[kK].release(n++);
      } while (!ends_item);

      if (item.num_parts > 1 && !Partials(arguments.scratch, item, slot).sum(grad_q)) continue;
      grad_q.scale(params.scale);
      store_gradient<Element, V::kEvict>(grad_q.at[0], arguments.grads.grad_q, item.sample,
                                         item.head, item.owned.slots[slot]);
    }
  }
};

}  // namespace

cudaError_t query_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                           const Streams& streams) {
  const AttentionParams& params = call.params;
  QueryGradientArguments arguments{call};
  const Work work(params, plan, Pass::kQueryGradient);
  SEQWEAVE_TRY(make_tensor_maps(arguments.q, params.q, params, Side::kQueries));
  SEQWEAVE_TRY(make_tensor_maps(arguments.grad_out, call.grads.grad_out, params, Side::kQueries));
  SEQWEAVE_TRY(make_tensor_maps(arguments.kv[kK], params.k, params, Side::kKeys));
  SEQWEAVE_TRY(make_tensor_maps(arguments.kv[kV], params.v, params, Side::kKeys));
  return with_variant<Pass::kQueryGradient>(params, plan, [&](auto variant) {
    using V = decltype(variant);
    return launch_persistent<V, QueryGradientBlock<V>>(arguments, work, scratch, streams);
  });
}

}  // namespace seqweave::kernels::sm90
