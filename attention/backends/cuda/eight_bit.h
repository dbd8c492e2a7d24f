// Which calls of the Hopper backend multiply in 8 bits. It needs no CUDA.
#pragma once

#include <algorithm>
#include <string_view>

#include "attention/backends/cuda/per_token.h"
#include "attention/spec/spec.h"

namespace seqweave::attention {

/// Why a call has no 8-bit products on Hopper, though it permits them. Empty if it has.
inline std::string_view eight_bit_refusal(const AttentionSpec& spec) {
  const AttentionOptions& options = spec.options;
  if (options.softcap || options.alibi_slopes.defined() || options.bias.defined() ||
      options.dropout.value() > 0) {
    return "with softcap, alibi_slopes, a bias or dropout";
  }
  // `explain` sees a rule before it has chosen.
  if (selects_per_token(spec) || (options.top_k && options.top_k->query_block == 1)) {
    return "with a selection by token";
  }
  // A head's keys lose one mean, which may be far from each document's own.
  if (options.document_ids.defined()) return "with document_ids";
  return std::max(spec.q.width, spec.v.width) > 128 ? "at head dims above 128" : "";
}

inline bool runs_in_eight_bits(const AttentionSpec& spec) {
  return spec.options.precision == ProductPrecision::kEightBit && eight_bit_refusal(spec).empty();
}

}  // namespace seqweave::attention
