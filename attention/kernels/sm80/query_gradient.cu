// dq = ds k. A block owns queries and streams keys and values, as in forward.
#include "attention/kernels/common/softmax.cuh"
#include "attention/kernels/sm80/variant.cuh"
#include "attention/kernels/sm80/walk.cuh"

namespace seqweave::kernels::sm80 {
namespace {

template <int kDim>
struct QueryGradientShared {
  using Walker = Walk<Pass::kQueryGradient, kDim>;
  typename Walker::OwnedTile q, grad_out;
  typename Walker::StreamedTile k[2], v[2];
  typename Walker::Shared walk;
};

template <class V>
__global__ __launch_bounds__(kThreads) void query_gradient_kernel(
    const __grid_constant__ AttentionParams params, const __grid_constant__ GradientParams grads,
    const __grid_constant__ Schedule schedule) {
  using Element = typename V::Element;
  using Walker = typename QueryGradientShared<V::kDim>::Walker;
  constexpr int kRows = Walker::kWarpSlots;
  auto& shared = shared_memory<QueryGradientShared<V::kDim>>();

  Walker walk(params, schedule, shared.walk);
  walk.load_owned(shared.q, params.q);
  walk.load_owned(shared.grad_out, grads.grad_out);
  const int kv_head = params.heads.kv_head(walk.head());

  RowStatistics statistics[kRows][2] = {};
#pragma unroll
  for (int row = 0; row < 2 * kRows; ++row) {
    const int token = walk.owned_token(row / 2, row % 2);
    if (token < 0) continue;
    statistics[row / 2][row % 2] = grads.statistics[walk.row_offset(walk.head()) + token];
  }

  RegisterTile<kRows, V::kDim / 16> grad_q;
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
        typename Walker::Scores grad;
        add_scores<Element>(grad, shared.grad_out, shared.v[stage]);
        grad.for_each([&](float& value, int m, int n, int i) {
          const RowStatistics row = statistics[m][Fragment::half(i)];
          if constexpr (V::kDropout) value = kept(m, n, i) ? value * params.dropout.keep_scale : 0;
          const float weight = softmax_weight(scores.at[m][n].x[i], params.scale, row.lse_base2);
          value = score_gradient(weight, value, row.out_dot_grad);
        });
        add_weighted(grad_q, Weights<Element, kRows, Walker::kStepSlots>(grad), shared.k[stage]);
      });

  grad_q.for_each([&](float& value, int, int, int) { value *= params.scale; });
  walk.template store_owned<Element>(grad_q, shared.q, grads.grad_q);
}

}  // namespace

cudaError_t query_gradient(const AttentionParams& params, const GradientParams& grads,
                           const PlanView& plan, cudaStream_t stream) {
  return with_variant(params, [&](auto variant) {
    using V = decltype(variant);
    using Shared = QueryGradientShared<V::kDim>;
    const Schedule schedule =
        Schedule::of(params, plan, Pass::kQueryGradient, Shared::Walker::kOwnedSlots);
    return launch(query_gradient_kernel<V>, grid_for<Shared>(schedule), stream, params, grads,
                  schedule);
  });
}

}  // namespace seqweave::kernels::sm80
