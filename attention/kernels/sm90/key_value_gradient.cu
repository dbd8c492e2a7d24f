// dv = p' dout and dk = ds' q, and in a backward of one pass dq = ds k too. Each consumer warpgroup
// owns 64 keys, keeps their dk and dv in registers, and streams queries. Scores are computed
// transposed, keys as rows, so they feed dk and dv from registers; only ds passes through shared
// memory, for dq.
#include "attention/kernels/sm90/key_pass.cuh"

namespace seqweave::kernels::sm90 {
namespace {

/// The named barriers below it belong to `Turns`.
constexpr int kGradScoresBarrier = 3;

template <class V, bool kAddsGradQ>
struct KeyValueGradientBlock {
  using Element = typename V::Element;
  static constexpr int kDim = V::kDim;
  /// A step's dq is two 64 x 64 parts, one for each consumer: side by side at head dim 128, and one
  /// below the other at 64.
  static constexpr int kStepSlots = kDim == 64 && kAddsGradQ ? 8 : 4;
  static constexpr int kStages = kAddsGradQ || (V::kNarrow && kDim == 128) ? 2 : 4;
  static constexpr bool kFolds = kAddsGradQ && folds_statistics(kDim, V::kTerms);
  static_assert(!kAddsGradQ || V::kConsumers == 2);
  using Pipe = Feed<Side::kKeys, V::kOwnedSlots, kStepSlots, kStages>;
  using Rounded = Weights<Element, 1, kStepSlots>;

  struct GradQBuffers {
    Tile<V::kOwnedSlots, kStepSlots * kSlotTokens> grad_scores[2];
    Outbox outboxes[V::kOwnedSlots];
    int numbers[V::kOwnedSlots];  ///< Of the outboxes' panels, if no register is left for them.
  };
  struct Subtractions {
    Subtraction lse, out_dot_grad;
  };
  struct Absent {};

  OwnedTile<V::kOwnedSlots, kDim> k, v;
  Tile<kStepSlots, kDim> streamed[2][kStages];
  std::conditional_t<kAddsGradQ, GradQBuffers, Absent> for_grad_q;
  BiasBuffer<V, kStepSlots> bias;
  std::conditional_t<kFolds, FoldedStatistics, SlotStatistics> statistics[kStages][kStepSlots];
  std::conditional_t<kFolds, Subtractions, Absent> less;
  Pipe pipe;

  __device__ __forceinline__ void produce(const KeyPassArguments& arguments) {
    pipe.produce(
        arguments.params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof k + sizeof v);
          k.template load<V::kEvict>(arguments.k, barrier, item);
          v.template load<V::kEvict>(arguments.v, barrier, item);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof streamed[0][0] + (which == kQ ? sizeof statistics[0] : 0));
          streamed[which][stage].load_streamed(arguments.streamed[which], barrier, step);
          if (which == kQ) load_streamed_statistics(statistics[stage], arguments, barrier, step);
        });
  }

  __device__ __forceinline__ void consume(const KeyPassArguments& arguments, int slot) {
    if constexpr (kFolds) {
      consume_in_step(arguments, slot);
    } else {
      consume_in_turns(arguments, slot);
    }
  }

  /// Both consumers go through a step together. Each starts a product as soon as it has the
  /// operands, and works on the next one's meanwhile.
  __device__ __forceinline__ void consume_in_step(const KeyPassArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    const int consumer = slot / kGroupSlots;
    Outbox& outbox = for_grad_q.outboxes[slot];
    const auto meet = [] { ptx::sync_named(kGradScoresBarrier, 2 * kGroupThreads); };
    if (slot == 0) {
      less.lse.init(&FoldedRow::lse);
      less.out_dot_grad.init(&FoldedRow::out_dot_grad);
    }
    ptx::fence_async_proxy();
    meet();

    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) break;

      RegisterTile<1, kDim / 16> grad_k, grad_v;
      uint32_t flags;
      const auto await_step = [&] {
        pipe.streamed_tiles[kQ].wait_until_full(n);
        flags = pipe.step(n).flags;
        pipe.streamed_tiles[kGradOut].wait_until_full(n);
      };
      await_step();
      int number = -1;  // Of the panel in the outbox.
      bool ends_item;
#pragma unroll 1
      do {
        const auto& q = streamed[kQ][n % kStages];
        const auto& grad_out = streamed[kGradOut][n % kStages];
        RegisterTile<1, kStepSlots> scores, grad;
        less.lse.template start<Element, kDim / 16>(scores, k.by_columns(consumer * kGroupSlots),
                                                    q.by_columns(), statistics[n % kStages]);
        less.out_dot_grad.template start<Element, kDim / 16>(
            grad, v.by_columns(consumer * kGroupSlots), grad_out.by_columns(),
            statistics[n % kStages]);
        ends_item = (flags & Pipe::Step::kEndsItem) != 0;
        const auto part = pipe.template warp_part<V>(params, item, n, flags, slot);
        wgmma::finish<1>(scores);
        part.mask(scores);
        const float to_base_2 = params.scale * kLog2E;
        scores.for_each([&](float& score, int, int, int) { score = ptx::exp2(score * to_base_2); });
        const Rounded weights(scores);
        wgmma::start<Element, kStepSlots>(grad_v, true, weights, grad_out.by_rows());

        wgmma::finish<1>(grad);
        grad.for_each([&](float& value, int m, int c, int i) { value *= scores.at[m][c].x[i]; });
        const Rounded grad_scores(grad);
        auto& all_grad_scores = for_grad_q.grad_scores[n % 2];
        all_grad_scores.write(slot, grad_scores.at[0]);
        wgmma::start<Element, kStepSlots>(grad_k, true, grad_scores, q.by_rows());

        // One fence serves ds and the last step's dq. A second, to send that sooner, costs far
        // more.
        ptx::fence_async_proxy();
        outbox.send(arguments.workspace.grad_q, number);
        number = pipe.step(n).slots[slot % kStepSlots].number * (kDim / 64) + consumer;
        meet();
        RegisterTile<1, GradientPanel::kFragments> grad_q;
        wgmma::start<Element, V::kOwnedSlots>(grad_q, false, all_grad_scores.by_rows(),
                                              k.by_rows(consumer));
        wgmma::finish<1>(grad_v, grad_k);
        pipe.streamed_tiles[kQ].release(n);
        pipe.streamed_tiles[kGradOut].release(n++);
        if (!ends_item) await_step();
        wgmma::finish<0>(grad_q);
        outbox.put(grad_q);
      } while (!ends_item);

      pipe.owned_tiles.release(items);
      ptx::fence_async_proxy();
      outbox.send(arguments.workspace.grad_q, number);
      deliver(grad_k, grad_v, arguments, item, slot);
    }
    ptx::wait_for_terms();
  }

  __device__ __forceinline__ void consume_in_turns(const KeyPassArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    const int consumer = slot / kGroupSlots;
    constexpr bool kHasSpareRegisters = kStepSlots == 4 && V::kPlain && !V::kNarrow;
    // A step takes two turns: one for the scores and their gradient, one for the sums.
    const Turns<V::kConsumers> turns(consumer);
    if constexpr (kAddsGradQ) for_grad_q.numbers[slot] = -1;
    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) break;

      pipe.template fetch_bias<V>(params, item, n, slot, bias.of(slot));
      RegisterTile<1, kDim / 16> grad_k, grad_v;
      bool ends_item;
#pragma unroll 1
      do {
        const auto& q = streamed[kQ][n % kStages];
        const auto& grad_out = streamed[kGradOut][n % kStages];
        RegisterTile<1, kStepSlots> scores, grad;
        pipe.streamed_tiles[kQ].wait_until_full(n);
        pipe.streamed_tiles[kGradOut].wait_until_full(n);
        turns.wait();
        wgmma::start<Element, kDim / 16>(scores, false, k.by_columns(consumer * kGroupSlots),
                                         q.by_columns());
        turns.pass();
        wgmma::start<Element, kDim / 16>(grad, false, v.by_columns(consumer * kGroupSlots),
                                         grad_out.by_columns());
        const uint32_t flags = pipe.step(n).flags;
        ends_item = (flags & Pipe::Step::kEndsItem) != 0;
        auto part = pipe.template warp_part<V>(params, item, n, flags, slot, bias.of(slot));
        part.draw();
        const ColumnStatistics<kStepSlots, kHasSpareRegisters> queries(statistics[n % kStages]);

        wgmma::finish<1>(scores);
        part.differentiate(scores, grad, queries, [&] {
          pipe.streamed_tiles[kQ].keep_ahead(scores, n);
          wgmma::finish<0>(grad);
          if (!kAddsGradQ && ends_item) pipe.owned_tiles.release(items);
        });
        const Rounded weights(scores);
        part.add_bias_gradient(grad, arguments.grads.grad_bias);
        const Rounded grad_scores(grad);
        if (!ends_item) pipe.template fetch_bias<V>(params, item, n + 1, slot, bias.of(slot));
        if constexpr (kAddsGradQ) {
          for_grad_q.grad_scores[n % 2].write(slot, grad_scores.at[0]);
          ptx::fence_async_proxy();
          for_grad_q.outboxes[slot].send(arguments.workspace.grad_q, for_grad_q.numbers[slot]);
          if (consumer != 0) ptx::arrive_named(kGradScoresBarrier, 2 * kGroupThreads);
        }

        turns.wait();
        wgmma::start<Element, kStepSlots>(grad_v, true, weights, grad_out.by_rows());
        if (!kAddsGradQ) turns.pass();
        wgmma::start<Element, kStepSlots>(grad_k, true, grad_scores, q.by_rows());
        RegisterTile<1, GradientPanel::kFragments> grad_q;
        const int panel = kDim == 128 ? consumer : 0;
        if constexpr (kAddsGradQ) {
          // The second consumer knows from its turn that the first has written its ds.
          if (consumer == 0) ptx::sync_named(kGradScoresBarrier, 2 * kGroupThreads);
          wgmma::start<Element, V::kOwnedSlots>(
              grad_q, false, for_grad_q.grad_scores[n % 2].by_rows(consumer - panel),
              k.by_rows(panel));
          turns.pass();
        }
        const int number = pipe.step(n).slots[slot % kStepSlots].number;
        wgmma::finish<kAddsGradQ ? 1 : 0>(grad_v, grad_k);
        pipe.streamed_tiles[kGradOut].release(n);
        pipe.streamed_tiles[kQ].release(n++);
        if constexpr (kAddsGradQ) {
          wgmma::finish<0>(grad_q);
          if (ends_item) pipe.owned_tiles.release(items);
          for_grad_q.outboxes[slot].put(grad_q);
          for_grad_q.numbers[slot] = number * (kDim / 64) + panel;
        }
      } while (!ends_item);

      deliver(grad_k, grad_v, arguments, item, slot);
    }
    if constexpr (kAddsGradQ) {
      ptx::fence_async_proxy();
      for_grad_q.outboxes[slot].send(arguments.workspace.grad_q, for_grad_q.numbers[slot]);
      ptx::wait_for_terms();
    }
  }

  __device__ __forceinline__ static void deliver(RegisterTile<1, kDim / 16>& grad_k,
                                                 RegisterTile<1, kDim / 16>& grad_v,
                                                 const KeyPassArguments& arguments,
                                                 const typename Pipe::Item& item, int slot) {
    const AttentionParams& params = arguments.params;
    if (item.num_parts > 1 && !Partials(arguments.scratch, item, slot).sum(grad_k, grad_v)) return;
    grad_k.scale(params.scale);
    if constexpr (!V::kPlain) grad_v.scale(params.dropout.keep_scale);
    const Slot keys = item.owned.slots[slot];
    store_gradient<Element, V::kEvict>(grad_v.at[0], arguments.grads.grad_v, item.sample, item.head,
                                       keys);
    store_gradient<Element, V::kEvict>(grad_k.at[0], arguments.grads.grad_k, item.sample, item.head,
                                       keys);
  }
};

/// With folded statistics the consumers gain by any register that the producer can spare.
template <class V>
struct WithLeanProducer : V {
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = 240;
};

}  // namespace

cudaError_t key_value_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                               const Streams& streams) {
  const AttentionParams& params = call.params;
  KeyPassArguments arguments{call};
  const Work work(params, plan, Pass::kKeyValueGradient);
  SEQWEAVE_TRY(arguments.map_tensors());
  return with_variant<Pass::kKeyValueGradient>(params, plan, [&](auto variant) {
    using V = decltype(variant);
    if (call.workspace.grad_q == nullptr) {
      return launch_persistent<V, KeyValueGradientBlock<V, false>>(arguments, work, scratch,
                                                                   streams);
    }
    if constexpr (!has_one_pass(V::kOwnedSlots, V::kDim, V::kTerms)) {
      return cudaErrorInvalidValue;
    } else {
      using Block = KeyValueGradientBlock<V, true>;
      using Launched = std::conditional_t<Block::kFolds, WithLeanProducer<V>, V>;
      return launch_persistent<Launched, Block>(arguments, work, scratch, streams);
    }
  });
}

}  // namespace seqweave::kernels::sm90
