// The steps of backward. A warpgroup holds dk and dv of 64 keys.
#pragma once

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/per_token/walk.cuh"

namespace seqweave::kernels::per_token {

/// A warp's 16 keys by a step's queries, or 16 queries by a panel of dq.
using Square = RegisterTile<1, kStepRows / 16>;

template <int kKeys>
constexpr int kBackwardThreads = kKeys / kSlotTokens * kLanes;

template <class Products, int kKeys, int kDim>
struct BackwardShared {
  using GradScores = Tile<kKeys, kStepRows>;
  /// Where there is no room for ds, it takes the place of dout.
  struct Absent {};

  Tile<kKeys, kDim> k, v;
  Tile<kStepRows, kDim> q[2], grad_out[2];
  [[no_unique_address]] std::conditional_t<Products::kHasRoom, GradScores, Absent> grad_scores;
  alignas(16) RowStatistics statistics[2][kStepRows];
  WalkState walk;
};

/// Hides the weights that the masks forbid. Here the keys are the rows.
template <class Walk>
__device__ __forceinline__ void mask_transposed(Square& weights, const Walk& walk, int step) {
  uint32_t visible[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    visible[half] = walk.visible_keys(step, walk.row(step, half * kLanes + lane()), warp() / 2);
  }
  if (__all_sync(ptx::kAllLanes, (visible[0] & visible[1]) == ptx::kAllLanes)) return;
  weights.for_each([&](float& weight, int, int n, int i) {
    const uint32_t keys =
        __shfl_sync(ptx::kAllLanes, visible[n / 2], n % 2 * 16 + Fragment::column(i));
    const int key = warp() % 2 * kSlotTokens + Fragment::row(Fragment::half(i));
    if ((keys >> key & 1) == 0) weight = 0;
  });
}

__device__ __forceinline__ void add_pair(float* sums, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(sums), float2{first, second});
#else
  atomicAdd(sums, first);
  atomicAdd(sums + 1, second);
#endif
}

/// Adds a warp's dk or dv to the float32 sums, or to a `continuation` if that is not null.
template <int kColumns, class Walk>
__device__ __forceinline__ void add_gradient(const RegisterTile<1, kColumns>& terms, float factor,
                                             const TensorView& gradient, float* continuation,
                                             const Walk& walk, const Step& step) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = warp() * kSlotTokens + Fragment::row(half);
    const int token = walk.key_token(step, key);
    float* row = continuation != nullptr ? continuation + key * 16 * kColumns
                                         : gradient.sums_of(step.sample, step.kv_head) +
                                               int64_t{token} * gradient.token_stride;
    const int width = token >= 0 ? gradient.width : 0;
#pragma unroll
    for (int part = 0; part < 2 * kColumns; ++part) {
      const float* pair = terms.at[0][part / 2].x + part % 2 * 4 + half * 2;
      if (part * 8 < width) {
        add_pair(row + part * 8 + Fragment::column(0), pair[0] * factor, pair[1] * factor);
      }
    }
  }
}

/// Scores are computed transposed, so that they feed the products for dk and dv from registers.
template <class Products, int kKeys, int kDim>
__global__ __launch_bounds__(
    kBackwardThreads<kKeys>,
    resident_workers(true,
                     kKeys)) void backward_kernel(const __grid_constant__ AttentionParams params,
                                                  const __grid_constant__ Chunk chunk,
                                                  const __grid_constant__ Backward backward) {
  using Element = typename Products::Element;
  using Rounded = Weights<Element, 1, kStepRows / 16>;
  using Shared = BackwardShared<Products, kKeys, kDim>;
  constexpr int kGroups = kBackwardThreads<kKeys> / kGroupThreads;
  constexpr int kOwnPanels = kDim / sm90::kPanelColumns / kGroups;
  static_assert(kOwnPanels == 1 || kOwnPanels == 2);
  auto& shared = shared_memory<Shared>();
  Walk<kKeys, kBackwardThreads<kKeys>> walk(params, chunk, shared.walk);
  const Interval steps = walk.steps();
  if (steps.size() == 0) return;
  // The shuffle tells the compiler that a warp agrees on it.
  const int group = kGroups == 1 ? 0 : __shfl_sync(ptx::kAllLanes, warp() / kGroupWarps, 0);
  const auto gather = [&](int n) {
    if (n >= steps.end) return;
    walk.gather(n, [&](auto copy, const Row& row, int index) {
      copy(shared.q[n & 1], params.q);
      copy(shared.grad_out[n & 1], backward.grad_out);
      if (lane() >= kSlotTokens / kGroups) return;
      ptx::copy_async<sizeof(RowStatistics)>(
          ptx::shared_address(&shared.statistics[n & 1][index]),
          backward.statistics + params.first_row(walk.step(n).sample, row.head) + row.token,
          row.exists);
    });
  };

  int n = steps.begin;
  gather(n);
  walk.load_keys(n, shared.k, shared.v);
#pragma unroll 1
  do {
    const bool continues = backward.continuations != nullptr && !walk.step(n).begins_list;
    RegisterTile<1, kDim / 16> grad_k, grad_v;
#pragma unroll 1
    do {
      auto& q = shared.q[n & 1];
      auto& grad_out = shared.grad_out[n & 1];
      const auto statistics = [&](int fragment, int i) {
        return shared.statistics[n & 1][16 * fragment + Fragment::column(i)];
      };
      const bool needs_mask = walk.template await_step<Products>();
      Square scores, grad;
      Products::start_scores(scores, shared.k, group, q);
      Products::start_scores(grad, shared.v, group, grad_out);
      gather(n + 1);
      walk.fetch_entries(n + 2);

      Products::template finish<1>(scores);
      scores.for_each([&](float& score, int, int fragment, int i) {
        score = ptx::exp2(fmaf(score, params.scale * kLog2E, -statistics(fragment, i).scaled_lse));
      });
      if (needs_mask) mask_transposed(scores, walk, n);
      const Rounded weights(scores);
      Products::start_weighted(grad_v, true, weights, grad_out);
      Products::template finish<1>(grad);
      grad.for_each([&](float& value, int, int fragment, int i) {
        value = scores.at[0][fragment].x[i] * (value - statistics(fragment, i).out_dot_grad);
      });
      const Rounded grad_scores(grad);
      Products::start_weighted(grad_k, true, grad_scores, q);

      auto& transposed = [&]() -> typename Shared::GradScores& {
        if constexpr (Products::kHasRoom) {
          return shared.grad_scores;
        } else {
          static_assert(sizeof(grad_out) >= sizeof(typename Shared::GradScores));
          __syncthreads();
          return reinterpret_cast<typename Shared::GradScores&>(grad_out);
        }
      }();
      Products::write(transposed, grad_scores);
      const int2 places = walk.own_places(n);
      Products::publish_tiles();
      __syncthreads();
      // A panel at a time, because the registers hold no more beside dk and dv.
      const float scale[2]{params.scale, params.scale};
      Square grad_q[kOwnPanels];
      const int panel = group * kOwnPanels;
      const auto store = [&](int own) {
        walk.template store_partial<Element, kDim>(places, grad_q[own], scale,
                                                   (panel + own) * sm90::kPanelColumns);
      };
      Products::start_transposed(grad_q[0], transposed, shared.k, panel);
      Products::template finish<0>(grad_v, grad_k, grad_q[0]);
      if constexpr (kOwnPanels > 1) {
        Products::start_transposed(grad_q[1], transposed, shared.k, panel + 1);
      }
      store(0);
      if constexpr (kOwnPanels > 1) {
        Products::template finish<0>(grad_q[1]);
        store(1);
      }
    } while (!walk.ends_keys(n++));

    if (n < steps.end) walk.load_keys(n, shared.k, shared.v);
    const auto continuation = [&](int which) {
      return continues ? backward.continuations + (blockIdx.x * 2 + which) * kKeys * kDim : nullptr;
    };
    const Step keys = walk.step(n - 1);
    add_gradient(grad_k, params.scale, backward.grad_k, continuation(0), walk, keys);
    add_gradient(grad_v, 1, backward.grad_v, continuation(1), walk, keys);
  } while (n < steps.end);
}

}  // namespace seqweave::kernels::per_token
