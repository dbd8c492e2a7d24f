#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace seqweave::config {

using Json = nlohmann::ordered_json;

/// JSON with `//`, `/* */` and `#` comments and trailing commas. A repeated key is an error.
Json parse_json(std::string_view text);

/// Applies `a.b=value` to an object. A value that is not JSON is taken as text.
void apply_override(Json& root, const std::string& assignment);

}  // namespace seqweave::config
