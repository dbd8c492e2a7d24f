#pragma once

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "seqweave/options.h"

namespace seqweave::test {

/// Fills new memory with NaN while the result lives. It takes PyTorch's deterministic mode, which
/// `options` are kept from following.
[[nodiscard]] inline auto poison_new_memory(AttentionOptions& options, bool poisons = true) {
  options.deterministic = options.deterministic.value_or(false);
  at::globalContext().setDeterministicAlgorithms(poisons, /*warn_only=*/true);
  return c10::make_scope_exit([] { at::globalContext().setDeterministicAlgorithms(false, false); });
}

}  // namespace seqweave::test
