// A config written out again, with its defaults filled in.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "seqweave/config.h"
#include "src/config/json_text.h"

namespace seqweave::config {

/// Every key, and null for what is unset. Reading it gives the same config.
Json to_json(const Config& config);

/// The `model` section, which is also a Transformers Llama config.
Json to_json(const ModelConfig& model);

/// The sections' keys by their full names, such as `train.seed`, each with its value as JSON text.
std::vector<std::pair<std::string, std::string>> settings_of(const Json& config);

}  // namespace seqweave::config
