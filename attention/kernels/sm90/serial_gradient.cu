// The pass that owns keys, at head dim 192. As in key_value_gradient.cu each consumer warpgroup
// owns 64 keys, but their dk and dv leave registers for only one tile of scores. So a step takes
// four turns: for the scores, for dout . v and dv, for dk, and for dq. The other consumer's turns
// keep the tensor cores busy in between.
#include "attention/kernels/sm90/key_pass.cuh"

namespace seqweave::kernels::sm90 {
namespace {

/// An atomicAdd that asks for no answer.
__device__ __forceinline__ void add_vector(float4& sum, float4 term) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sum), "f"(term.x),
               "f"(term.y), "f"(term.z), "f"(term.w)
               : "memory");
}

template <class V>
struct SerialBlock {
  using Element = typename V::Element;
  static constexpr int kStepSlots = 4;
  static constexpr int kStages = 2;
  static constexpr int kPanels = V::kDim / kPanelColumns;
  static_assert(V::kPlain && V::kConsumers == 2 && kPanels == 3);
  using Pipe = Feed<Side::kKeys, V::kOwnedSlots, kStepSlots, kStages>;
  using Scores = RegisterTile<1, kStepSlots>;
  using Rounded = Weights<Element, 1, kStepSlots>;

  OwnedTile<V::kOwnedSlots, V::kDim> k;
  OwnedTile<V::kOwnedSlots, V::kValueDim> v;
  Tile<kStepSlots, V::kDim> queries[kStages];
  Tile<kStepSlots, V::kValueDim> grad_outs[kStages];
  /// The turns guard it: a consumer writes its half after its second turn, and both read the whole
  /// in their fourth.
  Tile<V::kOwnedSlots, kStepSlots * kSlotTokens> all_grad_scores;
  Outbox outboxes[V::kOwnedSlots];
  SlotStatistics statistics[kStages][kStepSlots];
  int unsent_numbers[V::kOwnedSlots];  ///< Of the outboxes' panels.
  Pipe pipe;

  __device__ __forceinline__ void produce(const KeyPassArguments& arguments) {
    pipe.produce(
        arguments.params, arguments.order, arguments.scratch.queue,
        [&](const auto& item, ptx::Barrier& barrier) {
          expect_bytes(barrier, sizeof k + sizeof v);
          k.load(arguments.k, barrier, item);
          v.load(arguments.v, barrier, item);
        },
        [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
          if (which == kGradOut) {
            expect_bytes(barrier, sizeof grad_outs[0]);
            return grad_outs[stage].load_streamed(arguments.streamed[kGradOut], barrier, step);
          }
          expect_bytes(barrier, sizeof queries[0] + sizeof statistics[0]);
          queries[stage].load_streamed(arguments.streamed[kQ], barrier, step);
          load_streamed_statistics(statistics[stage], arguments, barrier, step);
        });
  }

  __device__ __forceinline__ void consume(const KeyPassArguments& arguments, int slot) {
    const AttentionParams& params = arguments.params;
    GradientPanel* const panels = arguments.workspace.grad_q;
    const int consumer = slot / kGroupSlots;
    const Turns<V::kConsumers> turns(consumer);
    unsent_numbers[slot] = -1;
    uint32_t n = 0;  // Counts steps over all items.
    for (uint32_t items = 0;; ++items) {
      pipe.owned_tiles.wait_until_full(items);
      const typename Pipe::Item& item = pipe.item(items);
      if (item.sample < 0) break;

      constexpr float kLift = std::is_same_v<Element, __half> ? 0x1p14F : 1;
      RegisterTile<1, V::kDim / 16> grad_k;
      RegisterTile<1, V::kValueDim / 16> grad_v;
      bool ends_item;
#pragma unroll 1
      do {
        const auto& q = queries[n % kStages];
        const auto& grad_out = grad_outs[n % kStages];
        Scores scores;
        pipe.streamed_tiles[kQ].wait_until_full(n);
        turns.wait();
        wgmma::start<Element, V::kDim / 16>(scores, false, k.by_columns(consumer * kGroupSlots),
                                            q.by_columns());
        turns.pass();
        pipe.streamed_tiles[kGradOut].wait_until_full(n);
        const uint32_t flags = pipe.step(n).flags;
        ends_item = (flags & Pipe::Step::kEndsItem) != 0;
        const auto part = pipe.template warp_part<V>(params, item, n, flags, slot);
        const ColumnStatistics<kStepSlots, true> columns(statistics[n % kStages]);
        wgmma::finish<0>(scores);
        part.weigh_again(scores, columns);
        // Float16 would lose small weights, whose gradients a scaled loss keeps.
        if constexpr (kLift != 1) scores.scale(kLift);
        const Rounded weights(scores);

        Scores grad;
        turns.wait();
        wgmma::start<Element, V::kValueDim / 16>(grad, false, v.by_columns(consumer * kGroupSlots),
                                                 grad_out.by_columns());
        wgmma::start<Element, kStepSlots>(grad_v, true, weights, grad_out.by_rows());
        turns.pass();
        wgmma::finish<1>(grad);
        grad.for_each([&](float& value, int m, int column, int i) {
          const float2 pair = ptx::unpack<Element>(weights.at[m][column][i / 2]);
          value = (value - columns(m, column, i).out_dot_grad) * (i % 2 == 0 ? pair.x : pair.y);
          if constexpr (kLift != 1) value *= 1 / kLift;
        });
        const Rounded grad_scores(grad);
        all_grad_scores.write(slot, grad_scores.at[0]);
        ptx::fence_async_proxy();

        turns.wait();
        wgmma::start<Element, kStepSlots>(grad_k, true, grad_scores, q.by_rows());
        turns.pass();
        outboxes[slot].send(panels, unsent_numbers[slot]);  // Any sooner, it would delay dk.
        wgmma::finish<1>(grad_v);
        pipe.streamed_tiles[kGradOut].release(n);
        const int number = pipe.step(n).slots[slot % kStepSlots].number;
        wgmma::finish<0>(grad_k);
        pipe.streamed_tiles[kQ].release(n++);
        if (panels != nullptr) add_grad_q(panels, number, slot, turns);
        if (ends_item) pipe.owned_tiles.release(items);
      } while (!ends_item);

      if (item.num_parts > 1 && !Partials(arguments.scratch, item, slot).sum(grad_k, grad_v))
        continue;
      grad_k.scale(params.scale);
      if constexpr (kLift != 1) grad_v.scale(1 / kLift);
      const Slot keys = item.owned.slots[slot];
      store_gradient<Element>(grad_v.at[0], arguments.grads.grad_v, item.sample, item.head, keys);
      store_gradient<Element>(grad_k.at[0], arguments.grads.grad_k, item.sample, item.head, keys);
    }
    ptx::fence_async_proxy();
    outboxes[slot].send(panels, unsent_numbers[slot]);
    ptx::wait_for_terms();
  }

 private:
  /// A consumer computes a panel of dq and half of the last. That half goes straight from
  /// registers, because shared memory has no room for it. `number` is that of the warp's queries,
  /// and -1 for a spare slot.
  __device__ __forceinline__ void add_grad_q(GradientPanel* panels, int number, int slot,
                                             const Turns<V::kConsumers>& turns) {
    constexpr int kVectors = 2 * GradientPanel::kFragments;
    constexpr int kPanelBytes = decltype(k)::kPanelBytes;
    const int consumer = slot / kGroupSlots;
    const int own = consumer * kPanelBytes;
    const int half =
        (kPanels - 1) * kPanelBytes + consumer * kPanelColumns / 2 * int{sizeof(Element)};
    const RowOperand keys{
        wgmma::SharedOperand<true>::at(ptx::shared_address(k.bytes) + own, half - own)};
    RegisterTile<1, V::kDim / 2 / 16> grad_q;
    turns.wait();
    wgmma::start<Element, V::kOwnedSlots>(grad_q, false, all_grad_scores.by_rows(), keys);
    turns.pass();
    wgmma::finish<0>(grad_q);
    outboxes[slot].put(grad_q);
    unsent_numbers[slot] = number * kPanels + consumer;
    if (number < 0) return;
    GradientPanel& last = panels[number * kPanels + kPanels - 1];
#pragma unroll
    for (int n = 0; n < kVectors / 2; ++n) {
      add_vector(last.at[consumer * kVectors / 2 + n][lane()], grad_q.vector(kVectors + n));
    }
  }
};

}  // namespace

cudaError_t serial_gradient(const BackwardCall& call, const PlanView& plan, void* scratch,
                            const Streams& streams) {
  const AttentionParams& params = call.params;
  KeyPassArguments arguments{call};
  const Work work(params, plan, Pass::kKeyValueGradient);
  SEQWEAVE_TRY(arguments.map_tensors());
  return with_variant<Pass::kKeyValueGradient, Form::kSerial>(params, plan, [&]<class V>(V) {
    return launch_persistent<V, SerialBlock<V>>(arguments, work, scratch, streams);
  });
}

}  // namespace seqweave::kernels::sm90
