// The steps of forward. `Products` has a family's matrix products, which may be asynchronous: a
// result is there once `finish` has named it.
#pragma once

#include <cfloat>

#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/per_token/partials.cuh"
#include "attention/kernels/per_token/terms.cuh"

namespace seqweave::kernels::per_token {

template <int kKeys, int kDim>
struct ForwardShared {
  Tile<kKeys, kDim> k, v;
  Tile<kStepRows, kDim> q[2];
  WalkState walk;
};

template <int kFragments, class Walk>
__device__ __forceinline__ void mask(RegisterTile<1, kFragments>& scores, const Walk& walk,
                                     int step) {
  uint32_t visible[2][kFragments / 2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = walk.own_row(step, half);
#pragma unroll
    for (int word = 0; word < kFragments / 2; ++word) {
      visible[half][word] = walk.visible_keys(step, row, word) >> Fragment::column(0);
    }
  }
  scores.for_each([&](float& score, int, int n, int i) {
    const int bit = n % 2 * 16 + Fragment::column_offset(i);
    if ((visible[Fragment::half(i)][n / 2] >> bit & 1) == 0) score = -INFINITY;
  });
}

/// Turns a warp's scores, which a positive `scale` brings to base 2, into unnormalised weights.
/// Gives each row's maximum and sum.
template <class Scores>
__device__ __forceinline__ void weigh(Scores& scores, float scale, float (&max)[2],
                                      float (&sum)[2]) {
  const auto over_row = [](float (&values)[2], auto join) {
#pragma unroll
    for (float& value : values) {
      value = join(value, __shfl_xor_sync(ptx::kAllLanes, value, 1));
      value = join(value, __shfl_xor_sync(ptx::kAllLanes, value, 2));
    }
  };
  max[0] = max[1] = -INFINITY;
  sum[0] = sum[1] = 0;
  scores.for_each([&](float& score, int, int, int i) {
    max[Fragment::half(i)] = fmaxf(max[Fragment::half(i)], score);
  });
  over_row(max, [](float a, float b) { return fmaxf(a, b); });
  // Not -inf, which would give NaN for a row that sees nothing.
#pragma unroll
  for (float& value : max) value = fmaxf(value * scale, -FLT_MAX);
  scores.for_each([&](float& score, int, int, int i) {
    score = ptx::exp2(fmaf(score, scale, -max[Fragment::half(i)]));
    sum[Fragment::half(i)] += score;
  });
  over_row(sum, [](float a, float b) { return a + b; });
}

template <class Products, int kKeys, int kDim, Terms kTerms>
__global__ __launch_bounds__(
    kGroupThreads,
    resident_workers(false, kKeys,
                     kDim)) void forward_kernel(const __grid_constant__ AttentionParams params,
                                                const __grid_constant__ Chunk chunk) {
  using Element = typename Products::Element;
  auto& shared = shared_memory<ForwardShared<kKeys, kDim>>();
  Walk<kKeys, kGroupThreads> walk(params, chunk, shared.walk);
  const Interval steps = walk.steps();
  const auto gather = [&](int n) {
    if (n < steps.end)
      walk.gather(n, [&](auto copy, const Row&, int, bool) { copy(shared.q[n & 1], params.q); });
  };

  gather(steps.begin);
  if (steps.size() > 0) walk.load_keys(steps.begin, shared.k, shared.v);
  walk.take_turn();
#pragma unroll 1
  for (int n = steps.begin; n < steps.end; ++n) {
    if (n > steps.begin && walk.ends_keys(n - 1)) walk.load_keys(n, shared.k, shared.v);
    const bool needs_mask = walk.template await_step<Products>();
    RegisterTile<1, kKeys / 16> scores;
    Products::start_scores(scores, shared.q[n & 1], 0, shared.k);
    gather(n + 1);
    walk.fetch_entries(n + 2);
    const int2 places = walk.own_places(n);
    const StepTerms<kTerms, Side::kQueries, decltype(walk)> terms(params, walk, n, 0);
    Products::template finish<0>(scores);

    float scale = kLog2E;
    if constexpr (kTerms != Terms::kPlain) {
      terms.complete(scores, [](float, int, int) {});
    } else if (params.scale > 0) {
      scale *= params.scale;
    } else {
      scores.scale(params.scale);
    }
    if (needs_mask) mask(scores, walk, n);
    float max[2], sum[2];
    weigh(scores, scale, max, sum);
    terms.drop(scores);
    const Weights<Element, 1, kKeys / 16> weights(scores);
    RegisterTile<1, kDim / 16> out;
    Products::start_weighted(out, false, weights, shared.v, 0);
    const bool is_second = lane() % 4 == 1;
    const int place = is_second ? places.y : places.x;
    if (place >= 0 && lane() % 4 < 2) {
      chunk.softmaxes[place] = {is_second ? max[1] : max[0], is_second ? sum[1] : sum[0]};
    }
    const auto inverse = [](float value) { return value == 0 ? 0 : __fdividef(1, value); };
    const float factor[2]{inverse(sum[0]), inverse(sum[1])};
    Products::template finish<0>(out);
    Partials<Element> partials(chunk, kDim / kPartialColumns);
#pragma unroll
    for (int column = 0; column < kDim; column += kPartialColumns) {
      if (column == 0 || column < params.out.width)
        partials.store(places, column / kPartialColumns, out.at[0] + column / 16, factor);
    }
    partials.store_exponents(places, {0, kDim / kPartialColumns});
  }
}

}  // namespace seqweave::kernels::per_token
