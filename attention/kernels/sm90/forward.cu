// out = softmax(q k') v. Each consumer warpgroup owns 64 queries, and all stream the same keys.
#include "attention/kernels/sm90/forward_result.cuh"
#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {
namespace {

struct ForwardArguments {
  TensorMaps q, kv[2];
  AttentionParams params;
  bool columns_follow;  ///< Whether another launch computes more columns of out.
  ItemOrder order;
  Scratch scratch;
};

template <class V>
constexpr Tiling tiling() {
  if (V::kNarrow) return {4, V::kDim == 64 ? 4 : 2, V::kDim};
  // Three consumers have no room for q in registers, nor has a step that is not plain.
  if (V::kDim <= 128) return {8, 2, V::kConsumers < 3 && V::kPlain ? V::kDim : 0};
  if (V::kDim == 192) return {8, 2, 0};
  if (V::kDim == 256) return {4, 2, V::kPlain ? 64 : 0};
  return {2, 2, 192};
}

template <class V>
struct ForwardBlock {
  using Element = typename V::Element;
  static constexpr int kDim = V::kDim;
  static constexpr int kColumns = lesser(V::kValueDim, kMaxResultColumns);
  static constexpr Tiling kTiling = tiling<V>();
  static constexpr int kStepSlots = kTiling.step_slots;
  static constexpr int kStages = kTiling.stages;
  /// Whether the softmax is on trial. The short steps of wider heads lose by its order of products.
  static constexpr bool kTries = V::kPlain && kDim <= 192;
  using Pipe = Feed<Side::kQueries, V::kOwnedSlots, kStepSlots, kStages>;
  using Queries = OwnedTile<V::kOwnedSlots, kDim, kTiling.held_columns>;

  Queries q;
  Tile<kStepSlots, kDim> k[kStages];
  Tile<kStepSlots, kColumns> v[kStages];
  BiasBuffer<V, kStepSlots> bias;
  Pipe pipe;

  __device__ __forceinline__ static bool is_needless(const AttentionParams& params) {
    return has_bias<V::kTerms>(params) && params.is_needless_forward();
  }

  __device__ __forceinline__ void produce(const ForwardArguments& arguments) {
    if (is_needless(arguments.params)) return;
    pipe.produce(
        arguments.params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof q);
          q.template load<V::kEvict>(arguments.q, barrier, item);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          load_key_or_value(which, k[stage], v[stage], arguments.kv, barrier, step);
        });
  }

  __device__ __forceinline__ void consume(const ForwardArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    if (is_needless(params)) return;
    const Turns<V::kConsumers> turns(slot / kGroupSlots);

    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items, ++n) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) return;
      pipe.template fetch_bias<V>(params, item, n, slot, bias.of(slot));
      const typename Queries::Operand queries(q, params.q, item, slot);
      if (Queries::kIsFreeAtOnce) pipe.owned_tiles.release(items);

      RegisterTile<1, kStepSlots> scores;
      RegisterTile<1, kColumns / 16> out;
      OnlineSoftmax<1> softmax(softmax_scale<V::kTerms>(params));
      uint32_t flags;
      const auto start_scores = [&] {
        pipe.streamed_tiles[kK].wait_until_full(n);
        flags = pipe.step(n).flags;
        turns.wait();
        wgmma::start<Element, kDim / 16>(scores, false, queries, k[n % kStages].by_columns());
      };
      const auto exponentiate = [&] {
        pipe.streamed_tiles[kK].release(n);
        auto part = pipe.template warp_part<V>(params, item, n, flags, slot, bias.of(slot));
        part.draw();
        const auto correction = part.weigh(scores, softmax);
        if ((flags & Pipe::Step::kEndsItem) == 0)
          pipe.template fetch_bias<V>(params, item, n + 1, slot, bias.of(slot));
        return correction;
      };
      const auto start_out = [&](const Weights<Element, 1, kStepSlots>& weights, uint32_t step) {
        wgmma::start<Element, kStepSlots>(out, true, weights, v[step % kStages].by_rows());
      };

      start_scores();
      turns.pass();
      wgmma::finish<0>(scores);
      exponentiate();
      Weights<Element, 1, kStepSlots> weights(scores);
      if constexpr (kTries) {
        // A softmax on trial is short enough to hide behind another consumer's products. It needs
        // the registers of the last weights, so their product goes first.
        pipe.streamed_tiles[kV].wait_until_full(n);
#pragma unroll 1
        while ((flags & Pipe::Step::kEndsItem) == 0) {
          start_out(weights, n++);
          start_scores();
          turns.pass();
          wgmma::finish<1>(out);
          pipe.streamed_tiles[kV].release(n - 1);
          pipe.streamed_tiles[kV].wait_until_full(n);
          wgmma::finish<0>(scores);
          pipe.streamed_tiles[kK].release(n);
          pipe.template warp_part<V>(params, item, n, flags, slot).mask(scores);
          softmax.step_on_trial(scores, weights, out);
        }
      } else {
        // The softmax of one step runs beside the second product of the step before.
#pragma unroll 1
        while ((flags & Pipe::Step::kEndsItem) == 0) {
          ++n;
          start_scores();
          turns.pass();
          pipe.streamed_tiles[kV].wait_until_full(n - 1);
          start_out(weights, n - 1);
          wgmma::finish<1>(scores);
          const auto correction = exponentiate();
          softmax.settle();
          pipe.streamed_tiles[kV].keep_ahead(scores, n - 1);
          wgmma::finish<0>(out);
          pipe.streamed_tiles[kV].release(n - 1);
          weights = Weights<Element, 1, kStepSlots>(scores);
          correction.apply(out);
        }
      }
      if (!Queries::kIsFreeAtOnce) pipe.owned_tiles.release(items);
      if (!kTries) pipe.streamed_tiles[kV].wait_until_full(n);
      start_out(weights, n);
      wgmma::finish<0>(out);
      pipe.streamed_tiles[kV].release(n);

      LogSumExp<1> lse = softmax.finish(out, params.dropout.keep_scale);
      deliver<V::kEvict>(out, lse, params, arguments.scratch, item, slot, arguments.columns_follow,
                         Element{});
    }
  }
};

}  // namespace

size_t forward_workspace_bytes(const AttentionParams& params, const PlanView& plan) {
  return Work(params, plan, Pass::kForward).scratch_bytes();
}

cudaError_t forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                    const Streams& streams) {
  ForwardArguments arguments{.params = params};
  const Work work(params, plan, Pass::kForward);
  SEQWEAVE_TRY(make_tensor_maps(arguments.q, params.q, params, Side::kQueries));
  SEQWEAVE_TRY(make_tensor_maps(arguments.kv[kK], params.k, params, Side::kKeys));
  for (int first = 0; first < params.v.width; first += kMaxResultColumns) {
    arguments.params.out = params.out.from_column(first);
    arguments.columns_follow = first + kMaxResultColumns < params.v.width;
    SEQWEAVE_TRY(
        make_tensor_maps(arguments.kv[kV], params.v.from_column(first), params, Side::kKeys));
    SEQWEAVE_TRY(with_variant<Pass::kForward>(params, plan, [&]<class V>(V) {
      return launch_persistent<V, ForwardBlock<V>>(arguments, work, workspace, streams);
    }));
  }
  return cudaSuccess;
}

}  // namespace seqweave::kernels::sm90
