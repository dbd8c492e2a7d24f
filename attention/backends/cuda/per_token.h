// The calls with a selection per token, which the hopper and portable backends hand over.
#pragma once

#include <string>

#include "attention/spec/spec.h"

namespace seqweave::attention {

inline bool selects_per_token(const AttentionSpec& spec) {
  return spec.options.selection && spec.options.selection->query_block == 1;
}

// `kernel` is kHopper or kPortable.
std::string per_token_refusal(const AttentionSpec& spec, Kernel kernel,
                              bool (*runs_on_current_device)());
ForwardResult per_token_forward(const Problem& problem, Kernel kernel);
Gradients per_token_backward(const Problem& problem, const BackwardInputs& inputs, Kernel kernel);

}  // namespace seqweave::attention
