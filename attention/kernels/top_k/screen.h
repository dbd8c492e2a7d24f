// Makes most choices with 16-bit products, and proves that float64 would make the same.
#pragma once

#include "attention/kernels/top_k/top_k.h"

namespace seqweave::kernels::top_k {

/// The rows that are left for float64. Null pointers stand for all.
struct OpenRows {
  int* counts;  ///< [batch, heads]
  int* rows;    ///< [batch, heads, rows]: numbers within the run, in any order.
};

/// It does nothing, and leaves `open` as it is, for a call that it does not serve.
cudaError_t screen(const ChoiceParams& params, void* workspace, OpenRows& open,
                   cudaStream_t stream);

}  // namespace seqweave::kernels::top_k
