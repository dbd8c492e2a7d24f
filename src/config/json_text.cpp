#include "src/config/json_text.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <system_error>
#include <vector>

#include "support/check.h"

namespace seqweave::config {
namespace {

constexpr std::streamsize kMaxFileBytes = 1 << 20;
constexpr int kMaxDepth = 64;
/// The parser's time is quadratic in these.
constexpr int kMaxKeysAndObjects = 4096;

/// The index after the string that opens at `quote`.
size_t end_of_string(std::string_view text, size_t quote) {
  size_t n = quote + 1;
  while (n < text.size() && text[n] != '"') n += text[n] == '\\' ? 2 : 1;
  return std::min(n + 1, text.size());
}

/// The index after the comment that starts at `n`; `n` itself if none does.
size_t end_of_comment(std::string_view text, size_t n) {
  const std::string_view rest = text.substr(n);
  if (rest.starts_with('#') || rest.starts_with("//")) {
    return std::min(text.find_first_of("\r\n", n), text.size());
  }
  if (!rest.starts_with("/*")) return n;
  const size_t close = text.find("*/", n + 2);
  require<ConfigError>(close != std::string_view::npos, "the comment on line {} is never closed",
                       1 + std::ranges::count(text.substr(0, n), '\n'));
  return close + 2;
}

/// Turns comments and trailing commas into spaces, so that the parser's line numbers still hold.
std::string strict_json(std::string_view text) {
  std::string strict(text);
  size_t last_token = 0;
  bool follows_value = false;  // Whether the last token is a comma after a value.
  for (size_t n = 0; n < text.size();) {
    if (const size_t end = end_of_comment(text, n); end > n) {
      for (; n < end; ++n) strict[n] = text[n] == '\n' ? '\n' : ' ';
    } else if (std::string_view(" \t\r\n").find(text[n]) != std::string_view::npos) {
      ++n;
    } else {
      if (follows_value && (text[n] == '}' || text[n] == ']')) strict[last_token] = ' ';
      follows_value = text[n] == ',' &&
                      std::string_view("{[,").find(text[last_token]) == std::string_view::npos;
      last_token = n;
      n = text[n] == '"' ? end_of_string(text, n) : n + 1;
    }
  }
  return strict;
}

/// A hint for the mistakes of people who write Python.
std::string_view hint_at(std::string_view text, size_t offset) {
  const std::string_view rest = text.substr(std::min(offset, text.size()));
  if (rest.starts_with("True") || rest.starts_with("False") || rest.starts_with("None")) {
    return " (JSON writes true, false and null)";
  }
  if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
    return " (JSON has no NaN or Infinity)";
  }
  if (rest.starts_with("\u00a0")) return " (that is a no-break space; type a plain one)";
  if (rest.starts_with("\u201c") || rest.starts_with("\u201d")) {
    return " (that is a curly quote; type a straight one)";
  }
  return rest.starts_with('\'') ? " (JSON strings take double quotes)" : "";
}

std::string_view without_exception_id(std::string_view message) {
  return message.substr(message.find("] ") + 2);
}

}  // namespace

Json parse_json(std::string_view text) {
  require<ConfigError>(text.find('\0') == std::string_view::npos,
                       "it holds zero bytes, as UTF-16 and binary files do; save it as UTF-8");
  require<ConfigError>(text.find_first_not_of(" \t\r\n") != std::string_view::npos,
                       "it is empty; {{}} gives the defaults");
  std::vector<std::set<std::string>> open_objects;
  int keys_and_objects = 0;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key || event == Json::parse_event_t::object_start) {
      require<ConfigError>(++keys_and_objects <= kMaxKeysAndObjects,
                           "it has more than {} keys and objects", kMaxKeysAndObjects);
    }
    require<ConfigError>(depth <= kMaxDepth, "it nests more than {} levels deep", kMaxDepth);
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key) {
      const auto& key = parsed.get_ref<const std::string&>();
      require<ConfigError>(open_objects.back().insert(key).second,
                           "the key \"{}\" appears twice in one object; keep one", key);
    }
    return true;
  };
  try {
    return Json::parse(strict_json(text), check);
  } catch (const Json::parse_error& error) {
    fail<ConfigError>("{}{}", without_exception_id(error.what()), hint_at(text, error.byte - 1));
  } catch (const Json::exception& error) {
    fail<ConfigError>("{}", without_exception_id(error.what()));
  }
}

Json load_json(const std::filesystem::path& file) {
  std::error_code error;
  require<ConfigError>(!std::filesystem::is_directory(file, error), "it is a folder, not a file");
  std::ifstream stream(file, std::ios::binary);
  if (!stream) fail<ConfigError>("cannot open it: {}", std::generic_category().message(errno));
  std::string text(kMaxFileBytes + 1, '\0');
  stream.read(text.data(), kMaxFileBytes + 1);
  require<ConfigError>(!stream.bad(), "cannot read it");
  require<ConfigError>(stream.gcount() <= kMaxFileBytes, "it is larger than the limit of {} bytes",
                       kMaxFileBytes);
  text.resize(stream.gcount());
  return parse_json(text);
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

void apply_override(Json& root, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  require<ConfigError>(equals != std::string::npos,
                       "the override \"{}\" must have the form key=value", assignment);
  require<ConfigError>(std::ranges::count(assignment.substr(0, equals), '.') < kMaxDepth,
                       "an override nests more than {} levels deep", kMaxDepth);
  Json* place = &root;
  for (size_t begin = 0; begin <= equals;) {
    const size_t end = std::min(assignment.find('.', begin), equals);
    require<ConfigError>(end > begin, "the override \"{}\" has an empty key", assignment);
    require<ConfigError>(place->is_object() || place->is_null(),
                         "the override \"{}\" reaches into a value that is not an object",
                         assignment);
    place = &(*place)[assignment.substr(begin, end - begin)];
    begin = end + 1;
  }
  std::string value = assignment.substr(equals + 1);
  // As a Python script formats them.
  if (value == "True") value = "true";
  if (value == "False") value = "false";
  if (value == "None") value = "null";
  *place = Json::accept(value) ? parse_json(value) : Json(value);
}

}  // namespace seqweave::config
