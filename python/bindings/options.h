// The keywords of seqweave.attention as operator arguments.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstddef>
#include <cstdint>

#include "seqweave/options.h"

namespace seqweave::python {

// Inductor cannot call an operator that has an argument named `kernel`.
constexpr const char* kOptionsSchema =
    "bool? causal=None, float? scale=None, int? window=None, float? dropout=None, "
    "Tensor? layout=None, Tensor? key_mask=None, Tensor? document_ids=None, Tensor? bias=None, "
    "Tensor? dropout_seed=None, float? softcap=None, Tensor? alibi_slopes=None, "
    "Tensor? sinks=None, bool? deterministic=None, str? forced_kernel=None";

/// Their places in that schema.
enum Option : uint8_t {
  kCausal,
  kScale,
  kWindow,
  kDropout,
  kLayout,
  kKeyMask,
  kDocumentIds,
  kBias,
  kDropoutSeed,
  kSoftcap,
  kAlibiSlopes,
  kSinks,
  kDeterministic,
  kKernel,
  kOptionCount,
};

/// Undefined for None.
at::Tensor tensor_of(const c10::IValue& value);

/// From the last kOptionCount of an operator's arguments.
AttentionOptions read_options(c10::ArrayRef<c10::IValue> arguments);

}  // namespace seqweave::python
