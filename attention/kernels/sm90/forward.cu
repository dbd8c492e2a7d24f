// out = softmax(q k') v. Each consumer warpgroup owns 64 queries, and all stream the same keys.
#include "attention/kernels/common/softmax.cuh"
#include "attention/kernels/sm90/pipeline.cuh"
#include "attention/kernels/sm90/scratch.cuh"
#include "attention/kernels/sm90/variant.cuh"

namespace seqweave::kernels::sm90 {
namespace {

constexpr int kStepSlots = 8;
constexpr int kStages = 2;
enum Streamed { kK, kV };

struct ForwardArguments {
  TensorMaps q, kv[2];
  AttentionParams params;
  Schedule schedule;
  Scratch scratch;
};

ScratchShape scratch_shape(const AttentionParams& params, const PlanView& plan) {
  // A row of out, and one vector for the log-sum-exp.
  return {params, plan, owned_slots(Pass::kForward, params.head_dim),
          padded_head_dim(params.head_dim) / 8 + 1};
}

template <int kDim>
struct ForwardShared {
  static constexpr int kOwnedSlots = owned_slots(Pass::kForward, kDim);
  static constexpr int kConsumers = kOwnedSlots / kGroupSlots;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  using Pipe = Pipeline<Side::kQueries, kOwnedSlots, kStepSlots, kStages>;

  Tile<kOwnedSlots, kDim> q;
  Tile<kStepSlots, kDim> kv[2][kStages];
  uint4 staging[kOwnedSlots][kSlotTokens][kDim / kVectorElements];
  Pipe pipe;
};

/// The consumers start their products in turn, so that one's softmax runs beside another's
/// products.
template <int kConsumers>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    ptx::sync_named(1 + consumer_, 2 * kGroupThreads);
  }
  __device__ __forceinline__ void pass() const {
    ptx::arrive_named(consumer_ + 1 == kConsumers ? 1 : consumer_ + 2, 2 * kGroupThreads);
  }

 private:
  int consumer_;
};

template <int kDim>
__device__ __forceinline__ void produce(const ForwardArguments& arguments,
                                        ForwardShared<kDim>& shared) {
  shared.pipe.produce(
      arguments.params, arguments.schedule, arguments.scratch.next_item,
      [&](const auto& item, ptx::Barrier& barrier) {
        expect_bytes(barrier, sizeof shared.q);
        shared.q.load(arguments.q, barrier, item.owned.slots[lane() % shared.kOwnedSlots].token,
                      item.head, item.sample);
      },
      [&](int which, const auto& step, int stage, ptx::Barrier& barrier) {
        const StreamedSlot& slot = step.slots[lane() % kStepSlots];
        expect_bytes(barrier, sizeof shared.kv[0][0]);
        shared.kv[which][stage].load(arguments.kv[which], barrier, slot.token, slot.head,
                                     step.sample);
      });
}

/// Leaves this part's result. For the last part to do so it returns true, and the whole item's
/// result.
template <int kColumns>
__device__ __forceinline__ bool merge(const Partials& partials, RegisterTile<1, kColumns>& out,
                                      float (&lse)[2]) {
  constexpr int kLse = 2 * kColumns;
  partials.write(0, out);
  partials.write(kLse, {lse[0], lse[1]});
  if (!partials.arrive()) return false;

  float shift[2] = {-INFINITY, -INFINITY};
  for (int part = 0; part < partials.count(); ++part) {
    const float4 other = partials.read(part, kLse);
    shift[0] = fmaxf(shift[0], other.x);
    shift[1] = fmaxf(shift[1], other.y);
  }
  for (float& value : shift) value = value == -INFINITY ? 0 : value;
  float sum[2] = {};
  out = {};
  for (int part = 0; part < partials.count(); ++part) {
    const float4 other = partials.read(part, kLse);
    const float weight[2] = {__expf(other.x - shift[0]), __expf(other.y - shift[1])};
    partials.add(part, 0, weight, out);
    sum[0] += weight[0];
    sum[1] += weight[1];
  }
  // A sum is 0 for a row with no key, and at least 1 otherwise.
  out.for_each([&](float& value, int, int, int i) {
    value = __fdividef(value, fmaxf(sum[Fragment::half(i)], 1));
  });
  lse[0] = shift[0] + __logf(sum[0]);
  lse[1] = shift[1] + __logf(sum[1]);
  return true;
}

template <class Element, int kDim>
__device__ __forceinline__ void consume(const ForwardArguments& arguments,
                                        ForwardShared<kDim>& shared) {
  const AttentionParams& params = arguments.params;
  using Pipe = typename ForwardShared<kDim>::Pipe;
  using Scores = RegisterTile<1, kStepSlots>;
  Pipe& pipe = shared.pipe;
  const int slot = __shfl_sync(ptx::kAllLanes, warp() - kGroupSlots, 0);
  const Turns<ForwardShared<kDim>::kConsumers> turns(slot / kGroupSlots);

  uint32_t n = 0;  // Counts steps over all items.
  for (uint32_t items = 0;; ++items, ++n) {
    pipe.owned_tiles.wait_until_full(items);
    const typename Pipe::Item& item = pipe.item(items);
    if (item.sample < 0) return;
    // In registers, q costs no shared-memory reads in the loop, and the next item's can be loading.
    // Three consumers have no room for it there.
    constexpr bool kHoldsQ = ForwardShared<kDim>::kConsumers == 2;
    uint32_t q[kDim / 16][4];
    if constexpr (kHoldsQ) {
#pragma unroll
      for (int k = 0; k < kDim / 16; ++k) ptx::load_matrices(q[k], shared.q.lane_address(slot, k));
      pipe.owned_tiles.release(items);
    }

    Scores scores;
    RegisterTile<1, kDim / 16> out;
    OnlineSoftmax<1> softmax(params.scale);
    uint32_t flags;
    const auto start_scores = [&] {
      pipe.streamed_tiles[kK].wait_until_full(n);
      flags = pipe.step(n).flags;
      turns.wait();
      const auto keys = shared.kv[kK][n % kStages].by_columns();
      if constexpr (kHoldsQ) {
        wgmma::start<Element, kDim / 16>(scores, false, [&](int k) -> auto& { return q[k]; }, keys);
      } else {
        wgmma::start<Element, kDim / 16>(scores, false,
                                         shared.q.by_columns(slot - slot % kGroupSlots), keys);
      }
    };
    const auto exponentiate = [&] {
      pipe.streamed_tiles[kK].release(n);
      if ((flags >> slot & 1) == 0) {
        item.owned.hide(scores, params.mask, item.sample, slot, pipe.step(n).slots);
      }
      return softmax.step(scores);
    };
    const auto start_out = [&](const Weights<Element, 1, kStepSlots>& weights, uint32_t step) {
      pipe.streamed_tiles[kV].wait_until_full(step);
      wgmma::start<Element, kStepSlots>(
          out, true, [&](int k) -> auto& { return weights.at[0][k]; },
          shared.kv[kV][step % kStages].by_rows());
    };

    start_scores();
    turns.pass();
    wgmma::finish<0>(scores);
    exponentiate();
    Weights<Element, 1, kStepSlots> weights(scores);
    // The softmax of one step runs beside the second product of the step before.
#pragma unroll 1
    while ((flags & Pipe::Step::kEndsItem) == 0) {
      ++n;
      start_scores();
      start_out(weights, n - 1);
      turns.pass();
      wgmma::finish<1>(scores);
      const auto correction = exponentiate();
      pipe.streamed_tiles[kV].keep_ahead(scores, n - 1);
      wgmma::finish<0>(out);
      pipe.streamed_tiles[kV].release(n - 1);
      weights = Weights<Element, 1, kStepSlots>(scores);
      correction.apply(out);
    }
    if constexpr (!kHoldsQ) pipe.owned_tiles.release(items);
    start_out(weights, n);
    wgmma::finish<0>(out);
    pipe.streamed_tiles[kV].release(n);

    float lse[2];
    softmax.finish(out, 1, [&](int, int half, float log_sum_exp) { lse[half] = log_sum_exp; });
    if (item.num_parts > 1 && !merge(Partials(arguments.scratch, item, slot), out, lse)) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = item.owned.token(slot, half);
      if (token >= 0 && lane() % 4 == 0) {
        params.lse[params.first_row(item.sample, item.head) + token] = lse[half];
      }
    }
    store_slot<Element, kDim / 16>(out.at[0], shared.staging[slot], item.owned.slots[slot],
                                   params.out.head(item.sample, item.head), params.out.token_stride,
                                   params.head_dim);
  }
}

template <class Element, int kDim>
__global__ __launch_bounds__(ForwardShared<kDim>::kThreads, 1) void forward_kernel(
    const __grid_constant__ ForwardArguments arguments) {
  constexpr bool kHasThree = ForwardShared<kDim>::kConsumers == 3;
  auto& shared = shared_memory<ForwardShared<kDim>>();
  shared.pipe.init();
  if (threadIdx.x < kGroupThreads) {
    ptx::lower_register_limit<kHasThree ? 32 : 56>();
    produce(arguments, shared);
  } else {
    ptx::raise_register_limit<kHasThree ? 160 : 224>();
    consume<Element>(arguments, shared);
  }
}

}  // namespace

bool runs_on_current_device() {
  return is_loadable(forward_kernel<__half, 64>);
}

size_t forward_workspace_bytes(const AttentionParams& params, const PlanView& plan) {
  return scratch_shape(params, plan).bytes();
}

cudaError_t forward(const AttentionParams& params, const PlanView& plan, void* workspace,
                    cudaStream_t stream) {
  ForwardArguments arguments{.params = params,
                             .schedule = Schedule::of(params, plan, Pass::kForward,
                                                      owned_slots(Pass::kForward, params.head_dim)),
                             .scratch = scratch_shape(params, plan).in(workspace)};
  SEQWEAVE_TRY(make_tensor_maps(arguments.q, params.q, params, Side::kQueries));
  SEQWEAVE_TRY(make_tensor_maps(arguments.kv[kK], params.k, params, Side::kKeys));
  SEQWEAVE_TRY(make_tensor_maps(arguments.kv[kV], params.v, params, Side::kKeys));
  return with_variant(params, [&](auto element, auto dim) {
    using Shared = ForwardShared<dim.value>;
    return launch_persistent<Shared>(forward_kernel<decltype(element), dim.value>, Shared::kThreads,
                                     arguments, stream);
  });
}

}  // namespace seqweave::kernels::sm90
