// All three gradients in one pass. Each consumer warpgroup owns 64 keys, keeps their dk and dv in
// registers, and streams queries. Scores are computed transposed, keys as rows, so they feed dk and
// dv from registers; only ds passes through shared memory, for dq.
#include "attention/kernels/sm90/pipeline.cuh"
#include "attention/kernels/sm90/query_workspace.cuh"
#include "attention/kernels/sm90/scratch.cuh"

namespace seqweave::kernels::sm90 {
namespace {

constexpr int kOwnedSlots = owned_slots(Pass::kKeyValueGradient, kMaxHeadDim);
constexpr int kConsumerThreads = 2 * kGroupThreads;
constexpr int kThreads = kGroupThreads + kConsumerThreads;
static_assert(kOwnedSlots == 2 * kGroupSlots);
constexpr int kStages = 2;
enum Streamed { kQ, kGradOut };

struct BackwardArguments {
  TensorMaps k, v, streamed[2];
  AttentionParams params;
  GradientParams grads;
  Schedule schedule;
  QueryWorkspace workspace;
  Scratch scratch;
};

ScratchShape scratch_shape(const AttentionParams& params, const PlanView& plan) {
  // A row of dk and one of dv.
  return {params, plan, kOwnedSlots, 2 * padded_head_dim(params.head_dim) / 8};
}

template <int kDim>
struct BackwardShared {
  /// A step's dq is two 64 x 64 parts, one for each consumer: side by side at head dim 128, and one
  /// below the other at 64.
  static constexpr int kStepSlots = kDim == 128 ? 4 : 8;
  using Pipe = Pipeline<Side::kKeys, kOwnedSlots, kStepSlots, kStages>;

  Tile<kOwnedSlots, kDim> k, v;
  Tile<kStepSlots, kDim> streamed[2][kStages];
  Tile<kOwnedSlots, kStepSlots * kSlotTokens> grad_scores[2];
  uint4 staging[kOwnedSlots][kSlotTokens][kPanelColumns / kVectorElements];
  SlotStatistics statistics[kStages][kStepSlots];
  Pipe pipe;
};

template <int kDim>
__device__ __forceinline__ void produce(const BackwardArguments& arguments,
                                        BackwardShared<kDim>& shared) {
  constexpr int kStepSlots = BackwardShared<kDim>::kStepSlots;
  shared.pipe.produce(
      arguments.params, arguments.schedule, arguments.scratch.next_item,
      [&](const auto& item, ptx::Barrier& barrier) {
        const int token = item.owned.slots[lane() % kOwnedSlots].token;
        expect_bytes(barrier, sizeof shared.k + sizeof shared.v);
        shared.k.load(arguments.k, barrier, token, item.head, item.sample);
        shared.v.load(arguments.v, barrier, token, item.head, item.sample);
      },
      [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
        const StreamedSlot& slot = step.slots[lane() % kStepSlots];
        expect_bytes(barrier, sizeof shared.streamed[0][0] +
                                  (which == kQ ? sizeof shared.statistics[0] : 0));
        shared.streamed[which][stage].load(arguments.streamed[which], barrier, slot.token,
                                           slot.head, step.sample);
        if (which != kQ || lane() >= kStepSlots) return;
        ptx::load_bytes(&shared.statistics[stage][lane()],
                        arguments.workspace.statistics + slot.number, sizeof(SlotStatistics),
                        barrier);
      });
}

/// Leaves this part's result. For the last part to do so it returns true, and the whole item's
/// result.
template <int kColumns>
__device__ __forceinline__ bool merge(const Partials& partials, RegisterTile<1, kColumns>& grad_k,
                                      RegisterTile<1, kColumns>& grad_v) {
  partials.write(0, grad_k);
  partials.write(2 * kColumns, grad_v);
  if (!partials.arrive()) return false;
  grad_k = grad_v = {};
  for (int part = 0; part < partials.count(); ++part) {
    partials.add(part, 0, {1, 1}, grad_k);
    partials.add(part, 2 * kColumns, {1, 1}, grad_v);
  }
  return true;
}

template <class Element, int kDim>
__device__ __forceinline__ void consume(const BackwardArguments& arguments,
                                        BackwardShared<kDim>& shared) {
  using Pipe = typename BackwardShared<kDim>::Pipe;
  constexpr int kStepSlots = BackwardShared<kDim>::kStepSlots;
  using Rounded = Weights<Element, 1, kStepSlots>;
  const AttentionParams& params = arguments.params;
  Pipe& pipe = shared.pipe;
  const int slot = __shfl_sync(ptx::kAllLanes, warp() - kGroupSlots, 0);
  const int consumer = slot / kGroupSlots;
  const int column_part = kDim == 128 ? consumer : 0;
  const int row_part = kDim == 128 ? 0 : consumer;

  uint32_t n = 0;  // Counts steps over all items.
  for (uint32_t items = 0;; ++items) {
    pipe.owned_tiles.wait_until_full(items);
    const typename Pipe::Item& item = pipe.item(items);
    if (item.sample < 0) return;

    RegisterTile<1, kDim / 16> grad_k, grad_v;
    uint32_t flags;
#pragma unroll 1
    do {
      const auto& q = shared.streamed[kQ][n % kStages];
      const auto& grad_out = shared.streamed[kGradOut][n % kStages];
      const SlotStatistics* statistics = shared.statistics[n % kStages];
      auto& shared_grad_scores = shared.grad_scores[n % 2];

      RegisterTile<1, kStepSlots> scores, grad;
      pipe.streamed_tiles[kQ].wait_until_full(n);
      wgmma::start<Element, kDim / 16>(scores, false, shared.k.by_columns(consumer * kGroupSlots),
                                       q.by_columns());
      pipe.streamed_tiles[kGradOut].wait_until_full(n);
      wgmma::start<Element, kDim / 16>(grad, false, shared.v.by_columns(consumer * kGroupSlots),
                                       grad_out.by_columns());
      const typename Pipe::Step& step = pipe.step(n);
      flags = step.flags;
      const int number = step.slots[slot % kStepSlots].number;

      wgmma::finish<1>(scores);
      if ((flags >> slot & 1) == 0) {
        item.owned.hide(scores, params.mask, item.sample, slot, step.slots);
      }
      scores.for_each([&](float& score, int, int column, int i) {
        score =
            softmax_weight(score, params.scale, statistics[column].lse_base2[Fragment::column(i)]);
      });
      pipe.streamed_tiles[kQ].keep_ahead(scores, n);
      wgmma::finish<0>(grad);
      grad.for_each([&](float& value, int, int column, int i) {
        value = score_gradient(scores.at[0][column].x[i], value,
                               statistics[column].out_dot_grad[Fragment::column(i)]);
      });
      const Rounded weights(scores);
      const Rounded grad_scores(grad);
#pragma unroll
      for (int column = 0; column < kStepSlots; ++column) {
        ptx::store_matrices(shared_grad_scores.lane_address(slot, column),
                            grad_scores.at[0][column]);
      }
      wgmma::start<Element, kStepSlots>(
          grad_v, true, [&](int k) -> auto& { return weights.at[0][k]; }, grad_out.by_rows());
      ptx::fence_async_proxy();
      ptx::sync_named(1, kConsumerThreads);
      RegisterTile<1, GradientPanel::kFragments> grad_q;
      wgmma::start<Element, kOwnedSlots>(grad_q, false, shared_grad_scores.by_rows(row_part),
                                         shared.k.by_rows(column_part));
      wgmma::start<Element, kStepSlots>(
          grad_k, true, [&](int k) -> auto& { return grad_scores.at[0][k]; }, q.by_rows());
      wgmma::finish<1>(grad_v, grad_q);
      pipe.streamed_tiles[kGradOut].release(n);
      if ((flags & Pipe::Step::kEndsItem) != 0) pipe.owned_tiles.release(items);
      if (number >= 0) {
        GradientPanel& sum =
            arguments.workspace.grad_q[int64_t{number} * (kDim / 64) + column_part];
#pragma unroll
        for (int v = 0; v < 2 * GradientPanel::kFragments; ++v) {
          ptx::add_to(&sum.at[v][lane()], grad_q.vector(v));
        }
      }
      wgmma::finish<0>(grad_k);
      pipe.streamed_tiles[kQ].release(n++);
    } while ((flags & Pipe::Step::kEndsItem) == 0);

    if (item.num_parts > 1 && !merge(Partials(arguments.scratch, item, slot), grad_k, grad_v)) {
      continue;
    }
    const auto store = [&](const auto& gradient, const TensorView& tensor) {
#pragma unroll
      for (int first = 0; first < kDim; first += kPanelColumns) {
        store_slot<Element, kPanelColumns / 16>(gradient.at[0] + first / 16, shared.staging[slot],
                                                item.owned.slots[slot],
                                                tensor.head(item.sample, item.head) + first,
                                                tensor.token_stride, params.head_dim - first);
      }
    };
    grad_k.for_each([&](float& value, int, int, int) { value *= params.scale; });
    store(grad_v, arguments.grads.grad_v);
    store(grad_k, arguments.grads.grad_k);
  }
}

template <class Element, int kDim>
__global__ __launch_bounds__(kThreads, 1) void backward_kernel(
    const __grid_constant__ BackwardArguments arguments) {
  auto& shared = shared_memory<BackwardShared<kDim>>();
  shared.pipe.init();
  if (threadIdx.x < kGroupThreads) {
    ptx::lower_register_limit<40>();
    produce(arguments, shared);
  } else {
    ptx::raise_register_limit<232>();
    consume<Element>(arguments, shared);
  }
}

}  // namespace

size_t backward_workspace_bytes(const AttentionParams& params, const PlanView& plan) {
  return scratch_shape(params, plan).bytes() + QueryWorkspace::bytes(params);
}

cudaError_t backward(const AttentionParams& params, const GradientParams& grads,
                     const PlanView& plan, void* memory, cudaStream_t stream) {
  const ScratchShape scratch = scratch_shape(params, plan);
  const QueryWorkspace workspace =
      QueryWorkspace::in(static_cast<char*>(memory) + scratch.bytes(), params);
  BackwardArguments arguments{
      .params = params,
      .grads = grads,
      .schedule = Schedule::of(params, plan, Pass::kKeyValueGradient, kOwnedSlots),
      .workspace = workspace,
      .scratch = scratch.in(memory)};
  SEQWEAVE_TRY(make_tensor_maps(arguments.k, params.k, params, Side::kKeys));
  SEQWEAVE_TRY(make_tensor_maps(arguments.v, params.v, params, Side::kKeys));
  SEQWEAVE_TRY(make_tensor_maps(arguments.streamed[kQ], params.q, params, Side::kQueries));
  SEQWEAVE_TRY(
      make_tensor_maps(arguments.streamed[kGradOut], grads.grad_out, params, Side::kQueries));
  const int64_t slots = QueryWorkspace::num_slots(params);
  return with_variant(params, [&](auto element, auto dim) {
    using Element = decltype(element);
    constexpr int kDim = dim.value;
    SEQWEAVE_TRY(launch(open_workspace_kernel<Element, kDim>, {slots, kOpenThreads}, stream, params,
                        grads.grad_out, workspace));
    SEQWEAVE_TRY(launch_persistent<BackwardShared<kDim>>(backward_kernel<Element, kDim>, kThreads,
                                                         arguments, stream));
    return launch(close_workspace_kernel<Element, kDim>, {slots, kDim / 64 * kLanes}, stream,
                  params, grads.grad_q, workspace);
  });
}

}  // namespace seqweave::kernels::sm90
