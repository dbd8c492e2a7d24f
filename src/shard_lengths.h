#pragma once

#include <cstdint>

#include "seqweave/sharding.h"

namespace seqweave {

/// Throws unless the sharding is one for this group that gives this rank so many tokens.
void check_shard_length(const Sharding& sharding, const Communicator& group, int64_t tokens);

}  // namespace seqweave
