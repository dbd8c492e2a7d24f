// out = softmax(q k') v. A block owns queries and streams keys and values.
#include "attention/kernels/common/softmax.cuh"
#include "attention/kernels/sm80/variant.cuh"
#include "attention/kernels/sm80/walk.cuh"

namespace seqweave::kernels::sm80 {
namespace {

template <int kDim>
struct ForwardShared {
  using Walker = Walk<Pass::kForward, kDim>;
  typename Walker::OwnedTile q;
  typename Walker::StreamedTile k[2], v[2];
  typename Walker::Shared walk;
};

template <class V>
__global__ __launch_bounds__(kThreads) void forward_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ Schedule schedule) {
  using Element = typename V::Element;
  using Walker = typename ForwardShared<V::kDim>::Walker;
  constexpr int kRows = Walker::kWarpSlots;
  auto& shared = shared_memory<ForwardShared<V::kDim>>();

  Walker walk(params, schedule, shared.walk);
  walk.load_owned(shared.q, params.q);
  const int kv_head = params.heads.kv_head(walk.head());

  RegisterTile<kRows, V::kDim / 16> out;
  OnlineSoftmax<kRows> softmax(params.scale);
  walk.run(
      [&](const StreamedSlot* step, int stage, int) {
        walk.load_streamed(step, kv_head, shared.k[stage], params.k, shared.v[stage], params.v);
      },
      [&](const StreamedSlot* step, int stage, int head) {
        typename Walker::Kept kept{};
        if constexpr (V::kDropout) kept = walk.draw_dropout(step, head);
        typename Walker::Scores scores;
        add_scores<Element>(scores, shared.q, shared.k[stage]);
        walk.mask(scores, step);
        softmax.step(scores).apply(out);
        if constexpr (V::kDropout) {
          scores.for_each([&](float& weight, int m, int n, int i) {
            if (!kept(m, n, i)) weight = 0;
          });
        }
        add_weighted(out, Weights<Element, kRows, Walker::kStepSlots>(scores), shared.v[stage]);
      });

  float* lse = params.lse + walk.row_offset(walk.head());
  softmax.finish(out, V::kDropout ? params.dropout.keep_scale : 1,
                 [&](int m, int half, float log_sum_exp) {
                   const int token = walk.owned_token(m, half);
                   if (token >= 0 && lane() % 4 == 0) lse[token] = log_sum_exp;
                 });
  walk.template store_owned<Element>(out, shared.q, params.out);
}

}  // namespace

cudaError_t forward(const AttentionParams& params, const PlanView& plan, cudaStream_t stream) {
  return with_variant(params, [&](auto variant) {
    using V = decltype(variant);
    using Shared = ForwardShared<V::kDim>;
    const Schedule schedule =
        Schedule::of(params, plan, Pass::kForward, Shared::Walker::kOwnedSlots);
    return launch(forward_kernel<V>, grid_for<Shared>(schedule), stream, params, schedule);
  });
}

}  // namespace seqweave::kernels::sm80
