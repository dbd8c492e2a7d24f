// What a fused attention kernel is given. Nothing under kernels/ knows about torch.
#pragma once

#include <cstdint>

#include "attention/kernels/mask.h"
#include "attention/kernels/plan_view.h"

namespace seqweave::kernels {

enum class DataType { kBfloat16, kFloat16 };

enum class Pass { kForward, kQueryGradient, kKeyValueGradient };

SEQWEAVE_HOST_DEVICE constexpr Side owned_side(Pass pass) {
  return pass == Pass::kKeyValueGradient ? Side::kKeys : Side::kQueries;
}

/// Rows are moved 16 bytes at a time: head dims, strides and addresses are multiples of this many
/// elements.
constexpr int kVectorElements = 8;
/// In bytes it fits 32 bits, so one wide multiplication gives a token's 64-bit offset.
constexpr int kMaxTokenStride = 1 << 30;

/// A [batch, tokens, heads, dim] tensor of 16-bit elements, with strides in elements.
struct TensorView {
  uint16_t* data;
  int64_t sample_stride;
  int64_t head_stride;
  int token_stride;  ///< Below kMaxTokenStride.
  int width;         ///< The head dim.
  /// Stands in for `data` in a result that holds earlier calls' terms. A gradient is added to it,
  /// and an output is merged with it by the log-sum-exp that the call finds in `lse`.
  float* sums = nullptr;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE uint16_t* head(int sample, int head) const {
    return data + sample * sample_stride + head * head_stride;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE float* sums_of(int sample, int head) const {
    return sums + sample * sample_stride + head * head_stride;
  }

  /// The columns from `first` on. The width is not positive if there are none.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE TensorView from_column(int first) const {
    TensorView rest = *this;
    rest.width -= first;
    if (data != nullptr) rest.data += first;
    if (sums != nullptr) rest.sums += first;
    return rest;
  }
};

/// An array over the call's samples and query heads and the whole sequence's queries and keys.
/// Strides are in elements, and 0 along an axis that is broadcast.
struct ScoreArray {
  void* data;       ///< Null for none.
  bool is_float32;  ///< Otherwise it has the type of q.
  /// Whether it has the type of q, and rows of keys that consist of aligned vectors.
  bool is_vectorised;
  int64_t sample_stride;
  int64_t head_stride;
  int query_stride;
  int key_stride;
};

struct Dropout {
  const int64_t* seed;  ///< On the device. Null for no dropout.
  uint32_t threshold;
  float keep_scale = 1;
  int first_sample;
};

/// What a kernel can do to scores beside masking them. Each is a run-time branch that costs
/// registers, so kernels are compiled for several sets.
enum class Terms {
  kPlain,
  kGeneral,  ///< Softcap, ALiBi and dropout.
  kBias,     ///< A bias and dropout.
  kAll,
};

SEQWEAVE_HOST_DEVICE constexpr Terms terms_for(bool softcap_or_alibi, bool bias, bool dropout) {
  if (bias) return softcap_or_alibi ? Terms::kAll : Terms::kBias;
  return softcap_or_alibi || dropout ? Terms::kGeneral : Terms::kPlain;
}

/// What the parameters below can say, and so what both kernel families declare as backends.
constexpr const char* kFeatures[]{
    "causal",        "scale",   "window",       "dropout",         "layout",        "key_mask",
    "document_ids",  "softcap", "alibi_slopes", "sinks",           "deterministic", "ring",
    "uneven_groups", "bias",    "window_sides", "unequal_lengths", "value_dim",     "sample_slopes",
    "lse_gradient",  "seen_by", "selection"};

struct AttentionParams {
  DataType dtype;
  int batch;
  float scale;
  Heads heads;
  Mask mask;
  Dropout dropout;
  int multiprocessors;  ///< That persistent kernels may fill.
  bool deterministic;   ///< Whether a head's output must not depend on the other heads of the call.
  float softcap;        ///< 0 for none.
  const float* alibi_slopes;  ///< For each sample and query head of the call. May be null.
  int query_offset;           ///< For ALiBi, query i stands at key position i + query_offset.
  const float* sinks;         ///< For each query head of the call. May be null.
  ScoreArray bias;            ///< Never with a softcap or sinks.
  /// Beside a huge bias, a log-sum-exp has lost the log of the sum. Backward then takes these
  /// values, which are shaped like `lse`, from the scores, after a forward that finds the
  /// log-sum-exp of what remains.
  const float* row_shifts;
  /// On the device. If it is false, the shifts are zero and that forward does nothing. May be null.
  const bool* has_row_shifts;
  TensorView q, k, v, out;
  float* lse;  ///< [batch, heads, queries]: natural log-sum-exp; -inf for a query with no score.

  [[nodiscard]] SEQWEAVE_HOST_DEVICE Terms terms() const {
    return terms_for(softcap > 0 || alibi_slopes != nullptr, bias.data != nullptr,
                     dropout.seed != nullptr);
  }

  /// Parts of an output are merged by their log-sum-exps, which a huge bias makes too coarse.
  [[nodiscard]] bool may_split(Pass pass) const {
    return pass != Pass::kForward || bias.data == nullptr;
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE bool is_needless_forward() const {
    return has_row_shifts != nullptr && !*has_row_shifts;
  }

  /// Where a query head's values start in an array shaped like `lse`.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int64_t first_row(int sample, int head) const {
    return (int64_t{sample} * heads.count + head) * mask.queries.count;
  }
};

/// What backward needs to know about a query beside its row of q.
struct alignas(8) RowStatistics {
  float scaled_lse;  ///< In base 2, but natural for a kernel that can take a bias.
  float out_dot_grad;
};

struct GradientParams {
  TensorView grad_out, grad_q, grad_k, grad_v;
  /// Like `lse`: each query's term of its sink's gradient, if there are sinks.
  float* sink_shares;
  const float* grad_lse;  ///< May be null.
  ScoreArray grad_bias;   ///< Float32 sums, to which the terms are added in any order.
};

}  // namespace seqweave::kernels
