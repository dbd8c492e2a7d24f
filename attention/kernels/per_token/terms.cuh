// Softcap, ALiBi and dropout, for a step whose queries each have their own token and head.
#pragma once

#include "attention/kernels/dropout.h"
#include "attention/kernels/per_token/walk.cuh"

namespace seqweave::kernels::per_token {

/// A warp's part of a step. The rows of its scores are of `kRowSide`.
///
/// A lane knows two queries: its own rows, or else one of each 32 columns, which it tells the rest.
template <Terms kTerms, Side kRowSide, class Walk>
class StepTerms {
 public:
  using Scores = RegisterTile<1, kStepRows / 16>;

  /// The scores' keys start at `slot` of the tile.
  __device__ __forceinline__ StepTerms(const AttentionParams& params, const Walk& walk, int step,
                                       int slot)
      : params_(params), walk_(walk), step_(step), slot_(slot) {
    if (params.dropout.seed != nullptr) draw_dropout();
  }

  /// From products to scores. Calls `capped(derivative, n, i)` under a softcap.
  template <class Capped>
  __device__ __forceinline__ void complete(Scores& scores, Capped capped) const {
    if (params_.softcap > 0) {
      const float inner = __fdividef(params_.scale, params_.softcap);
      scores.for_each([&](float& score, int, int n, int i) {
        const float squashed = ptx::tanh(score * inner);
        capped(1 - squashed * squashed, n, i);
        score = squashed * params_.softcap;
      });
    } else {
      scores.scale(params_.scale);
    }
    if (params_.alibi_slopes != nullptr) subtract_alibi(scores);
  }

  __device__ __forceinline__ void drop(Scores& values) const {
    if (params_.dropout.seed == nullptr) return;
    values.for_each([&](float& value, int, int n, int i) {
      if ((kept_ >> (n * Fragment::kSize + i) & 1) == 0) value = 0;
    });
  }

 private:
  static constexpr bool kRowsAreQueries = kRowSide == Side::kQueries;

  __device__ __forceinline__ int column(int i) const {
    return lane_ % 4 * 2 + Fragment::column_offset(i);
  }

  template <class Value>
  __device__ __forceinline__ Value of_query(const Value (&known)[2], int n, int i) const {
    if (kRowsAreQueries) return known[Fragment::half(i)];
    return __shfl_sync(ptx::kAllLanes, n < 2 ? known[0] : known[1], n % 2 * 16 + column(i));
  }

  __device__ __forceinline__ int key(int n, int i) const {
    return kRowsAreQueries ? 16 * n + column(i) : Fragment::half(i) * 8 + lane_ / 4;
  }

  __device__ __forceinline__ Row known_row(int half) const {
    return kRowsAreQueries ? walk_.own_row(step_, half) : walk_.row(step_, half * kLanes + lane_);
  }

  __device__ __forceinline__ int position(const Row& row) const {
    return row.exists ? position_of(params_.mask.queries, row.token) : 0;
  }

  __device__ __forceinline__ int first_key() const {
    return walk_.step(step_).first_position + slot_ * kSlotTokens;
  }

  __device__ __forceinline__ void subtract_alibi(Scores& scores) const {
    const float* of_heads = params_.alibi_slopes + walk_.step(step_).sample * params_.heads.count;
    float slopes[2];
    float distances[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = known_row(half);
      slopes[half] = row.exists ? __ldg(of_heads + row.head) : 0;
      distances[half] = static_cast<float>(position(row) + params_.query_offset - first_key());
    }
    // One conversion serves all keys, which lie at fixed offsets.
    const auto corner = static_cast<float>(key(0, 0));
    scores.for_each([&](float& score, int, int n, int i) {
      const float offset =
          kRowsAreQueries ? 16 * n + Fragment::column_offset(i) : 8 * Fragment::half(i);
      score -= of_query(slopes, n, i) * fabsf(of_query(distances, n, i) - corner - offset);
    });
  }

  __device__ __forceinline__ void draw_dropout() {
    const auto seed = static_cast<uint64_t>(*params_.dropout.seed);
    uint32_t query_keys[2];
    uint32_t key_streams[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = known_row(half);
      const auto stream = [&](Side side) {
        return dropout::stream<uint32_t>(side, seed, seed >> 32,
                                         params_.dropout.first_sample + walk_.step(step_).sample,
                                         params_.heads.first + row.head);
      };
      query_keys[half] = dropout::token_key<uint32_t>(stream(Side::kQueries), position(row));
      key_streams[half] = stream(Side::kKeys);
    }
    // Not unrolled, so that the draws hold few registers.
#pragma unroll 1
    for (int n = 0; n < kStepRows / 16; ++n) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) {
        const uint32_t draw = dropout::draw(
            of_query(query_keys, n, i),
            dropout::token_key<uint32_t>(of_query(key_streams, n, i), first_key() + key(n, i)));
        bits |= static_cast<uint32_t>(draw >= params_.dropout.threshold) << i;
      }
      kept_ |= bits << n * Fragment::kSize;
    }
  }

  const AttentionParams& params_;
  const Walk& walk_;
  int step_;
  int slot_;
  /// Read anew, so that the loop over steps keeps nothing that follows from it in registers.
  uint32_t lane_ = ptx::fresh_thread_index() % kLanes;
  uint32_t kept_ = 0;
};

template <Side kRowSide, class Walk>
struct StepTerms<Terms::kPlain, kRowSide, Walk> {
  __device__ __forceinline__ StepTerms(const AttentionParams&, const Walk&, int, int) {}

  template <class Scores>
  __device__ __forceinline__ void drop(Scores&) const {}
};

}  // namespace seqweave::kernels::per_token
