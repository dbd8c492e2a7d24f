#include "launcher/storage/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "support/check.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxHeaderBytes = 1 << 24;

json parse_object(std::string_view text) {
  require(text.size() <= kMaxHeaderBytes, "its JSON is larger than the limit of {} bytes",
          kMaxHeaderBytes);
  json object = json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(object.is_object(), "its JSON is damaged");
  return object;
}

uint64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, uint64_t> kSizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},
      {"I32", 4},  {"F32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  const auto found = kSizes.find(dtype);
  require(found != kSizes.end(), "its dtype \"{:.20}\" is not known", dtype);
  return found->second;
}

Shape sizes_at(const json& entry, const char* key) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  require(entry.contains(key) && entry[key].is_array() &&
              std::all_of(entry[key].begin(), entry[key].end(), is_size),
          "its {} must be a list of sizes", key);
  return entry[key].get<Shape>();
}

StoredTensor parse_entry(const json& entry, std::string_view data) {
  require(entry.contains("dtype") && entry["dtype"].is_string(), "it has no dtype");
  StoredTensor tensor{
      .dtype = entry["dtype"].get<std::string>(), .shape = sizes_at(entry, "shape"), .bytes = {}};
  const Shape range = sizes_at(entry, "data_offsets");
  require(range.size() == 2 && range[0] <= range[1], "its data_offsets are not a range");
  require(range[1] <= std::ssize(data), "the file is cut short: it lacks {} of this tensor's bytes",
          range[1] - std::max(range[0], std::ssize(data)));
  tensor.bytes = data.substr(range[0], range[1] - range[0]);
  uint64_t bytes = element_bytes(tensor.dtype);
  bool overflows = false;
  for (const int64_t size : tensor.shape) overflows |= __builtin_mul_overflow(bytes, size, &bytes);
  require(!overflows && bytes == tensor.bytes.size(), "its shape does not fit its {} bytes",
          tensor.bytes.size());
  return tensor;
}

void check_coverage(const std::map<std::string, StoredTensor>& tensors, std::string_view data) {
  std::multiset<std::pair<const char*, size_t>> ranges;
  for (const auto& [name, tensor] : tensors)
    ranges.emplace(tensor.bytes.data(), tensor.bytes.size());
  for (const auto& [start, size] : ranges) {
    require(start == data.data(), "its tensors overlap or leave gaps");
    data.remove_prefix(size);
  }
  require(data.empty(), "it has {} bytes after its last tensor", data.size());
}

}  // namespace

std::map<std::string, StoredTensor> parse_safetensors(std::string_view file) {
  require(!file.starts_with("version https://git-lfs"),
          "it is a Git LFS pointer, not the weights; run git lfs pull");
  require(file.size() >= kLengthBytes, "it is cut short: it has {} bytes", file.size());
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), kLengthBytes);
  file.remove_prefix(kLengthBytes);
  require(header_bytes <= file.size(), "it is cut short, or is not a safetensors file");
  const json header = parse_object(file.substr(0, header_bytes));
  const std::string_view data = file.substr(header_bytes);

  std::map<std::string, StoredTensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    tensors[item.key()] = naming(item.key(), [&] { return parse_entry(item.value(), data); });
  }
  check_coverage(tensors, data);
  return tensors;
}

std::string safetensors_header(const std::vector<std::pair<std::string, Shape>>& tensors) {
  json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, shape] : tensors) {
    int64_t bytes = sizeof(float);
    for (const int64_t size : shape) bytes *= size;
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');  // Aligns the tensors.
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  return text.insert(0, length.data(), length.size());
}

std::vector<std::string> parse_shard_index(std::string_view file) {
  json index = parse_object(file);
  require(index["weight_map"].is_object(), "it has no weight_map");
  std::set<std::string> names;
  for (const json& name : index["weight_map"]) {
    require(name.is_string() && name.get<std::string>().find('/') == std::string::npos,
            "its weight_map must name files in the same folder");
    names.insert(name.get<std::string>());
  }
  return {names.begin(), names.end()};
}

TensorFiles::TensorFiles(const std::vector<fs::path>& files) {
  for (const fs::path& file : files) {
    const std::string_view bytes = files_.emplace_back(file).bytes();
    auto tensors = naming(file, [&] { return parse_safetensors(bytes); });
    tensors_.merge(tensors);
    if (!tensors.empty())
      fail("{}: {} is in another file too", file.string(), tensors.begin()->first);
  }
}

TensorFiles TensorFiles::of_model(const fs::path& folder) {
  const fs::path whole = folder / "model.safetensors";
  if (fs::exists(whole)) return TensorFiles({whole});
  const fs::path index = folder / "model.safetensors.index.json";
  require(fs::exists(index),
          "{} has no model.safetensors; Transformers' save_pretrained converts other formats",
          folder.string());
  const MappedFile mapped(index);
  std::vector<fs::path> shards;
  for (const std::string& name : naming(index, [&] { return parse_shard_index(mapped.bytes()); })) {
    shards.push_back(folder / name);
  }
  return TensorFiles(shards);
}

}  // namespace seqweave::launcher
