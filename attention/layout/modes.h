// DeepSpeed's named sparsity patterns.
#pragma once

#include <cstdint>
#include <vector>

#include "seqweave/sparsity.h"

namespace seqweave::layout {

/// Throws a ConfigError that names the key if the mode's fields make no sense at any length.
void validate(const SparsityConfig& config);

bool is_unidirectional(const SparsityConfig& config);

/// Of every field, for comparing configs between ranks.
uint64_t hash_of(const SparsityConfig& config);

/// The words of a BlockTable.
std::vector<int32_t> encode_mode(const SparsityConfig& config, int64_t num_heads,
                                 int64_t sequence_length, int64_t model_parallel_size = 1);

}  // namespace seqweave::layout
