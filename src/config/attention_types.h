// `attention.type` may list several types, and each reads only the settings that mean something to
// it. A registered type reads all.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "seqweave/config.h"

namespace seqweave::config {

/// Never empty.
inline std::vector<std::string> attention_types(const Config& config) {
  if (!config.attention.types.empty()) return config.attention.types;
  return {config.sparse_attention ? "block_sparse" : "flash"};
}

inline bool takes_sparsity(std::string_view type) {
  return type != "dense" && type != "flash";
}

inline bool takes_kernel(std::string_view type) {
  return type != "dense";
}

inline bool takes_extras(std::string_view type) {
  return takes_sparsity(type) && type != "block_sparse";
}

}  // namespace seqweave::config
