#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace seqweave::config {

using Json = nlohmann::ordered_json;

/// JSON with `//`, `/* */` and `#` comments and trailing commas. A repeated key is an error.
Json parse_json(std::string_view text);

/// The same from a file of limited size. Errors do not name the file.
Json load_json(const std::filesystem::path& file);

/// Never throws: a path need not be UTF-8.
std::string to_text(const Json& json, int indent = -1);

/// Applies `a.b=value` to an object. A value that is not JSON is taken as text.
void apply_override(Json& root, const std::string& assignment);

}  // namespace seqweave::config
