// The readers of the two sections whose formats come from other tools.
#pragma once

#include "seqweave/config.h"
#include "src/config/section.h"

namespace seqweave::config {

/// DeepSpeed's `sparse_attention`.
SparsityConfig read_sparse_attention(Section& section);

/// A Transformers Llama config. Its `attention_dropout` goes to `attention`.
ModelConfig read_model(Section& section, AttentionConfig& attention);

/// The `model` section that a pretrained model's config.json amounts to. Keys that Transformers
/// would ignore in a Llama are left out, with a notice.
Json pretrained_model_section(const Json& llama, std::vector<std::string>& notices);

}  // namespace seqweave::config
