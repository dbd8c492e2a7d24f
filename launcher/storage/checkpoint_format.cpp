#include "launcher/storage/checkpoint_format.h"

#include <algorithm>
#include <limits>

#include "src/config/section.h"
#include "src/config/to_json.h"

namespace seqweave::launcher {
namespace {

using config::Json;
using config::Section;

constexpr int64_t kLargestCount = int64_t{1} << 62;
constexpr size_t kBytesPerProgress = 1 << 26;

std::string file_text(const Json& json) {
  return config::to_text(json, 2) + '\n';
}

int64_t count_at(Section& section, const char* key, int64_t most = kLargestCount) {
  require(section.has(key), "it has no \"{}\"", key);
  int64_t count = 0;
  section.read(key, count, int64_t{0}, most);
  return count;
}

uint32_t crc32_at(Section& section, const char* key) {
  return static_cast<uint32_t>(count_at(section, key, std::numeric_limits<uint32_t>::max()));
}

Section section_at(Section& section, const std::string& key) {
  require(section.has(key), "it has no \"{}\"", key);
  return section.section(key).value();
}

}  // namespace

bool is_checkpoint(const std::filesystem::path& folder) {
  std::error_code ignored;
  return exists(folder / kManifestFile, ignored) && exists(folder / kStateFile, ignored);
}

std::string manifest_text(const Manifest& manifest) {
  Json files = Json::object();
  for (const auto& [name, digest] : manifest) {
    files[name] = {{"bytes", digest.bytes}, {"crc32", digest.crc32}};
  }
  return file_text({{"format_version", kFormatVersion}, {"files", files}});
}

Manifest parse_manifest(std::string_view text) {
  require(!text.empty(), "it is empty");
  const Json json = config::parse_json(text);
  Section root(json, "");
  const int64_t version = count_at(root, "format_version");
  require(version == kFormatVersion,
          "it has format version {}, and this Seqweave reads version {}; use a newer Seqweave",
          version, kFormatVersion);
  Section files = section_at(root, "files");
  Manifest manifest;
  for (const std::string& name : files.keys()) {
    Section file = section_at(files, name);
    manifest[name] = {.bytes = count_at(file, "bytes"), .crc32 = crc32_at(file, "crc32")};
  }
  return manifest;
}

std::string model_config_text(const Config& config) {
  ModelConfig model = config.model;
  model.max_position_embeddings =
      std::max(model.max_position_embeddings.value_or(0), config.train.seq_len);
  Json json{{"architectures", {"LlamaForCausalLM"}},
            {"model_type", "llama"},
            {"hidden_act", "silu"},
            {"attention_bias", false},
            {"mlp_bias", false},
            {"torch_dtype", "float32"}};
  json.update(config::to_json(model));
  return file_text(json);
}

std::string state_text(const TrainingState& state, const Config& config) {
  return file_text({{"step", state.step},
                    {"samples", state.samples},
                    {"updates", state.updates},
                    {"loss_scale", state.loss_scale ? Json(*state.loss_scale) : Json()},
                    {"data_tokens", state.data_tokens},
                    {"data_crc32", state.data_crc32},
                    {"config", config::to_json(config)}});
}

SavedRun parse_state(std::string_view text) {
  const Json json = config::parse_json(text);
  Section root(json, "");
  TrainingState state{.step = count_at(root, "step", Section::kMaxCount),
                      .samples = count_at(root, "samples"),
                      .updates = count_at(root, "updates", Section::kMaxCount),
                      .data_tokens = count_at(root, "data_tokens"),
                      .data_crc32 = crc32_at(root, "data_crc32")};
  if (root.has("loss_scale")) root.read_positive("loss_scale", state.loss_scale.emplace());
  section_at(root, "config");
  const auto settings = config::settings_of(*root.find("config"));
  return {.state = state, .settings = {settings.begin(), settings.end()}};
}

void verify_file(const std::filesystem::path& folder, const std::string& name,
                 const std::function<void()>& on_progress) {
  const MappedFile manifest_file(folder / kManifestFile);
  const FileDigest expected = naming(folder / kManifestFile, [&] {
    const Manifest manifest = parse_manifest(manifest_file.bytes());
    require(manifest.contains(name), "it does not list {}", name);
    return manifest.at(name);
  });
  const std::string path = (folder / name).string();
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  require(std::ssize(bytes) == expected.bytes, "{} is damaged: it has {} bytes, and {} says {}",
          path, bytes.size(), kManifestFile, expected.bytes);
  uint32_t checksum = 0;
  for (size_t first = 0; first < bytes.size(); first += kBytesPerProgress) {
    checksum = crc32(bytes.substr(first, kBytesPerProgress), checksum);
    on_progress();
  }
  require(checksum == expected.crc32, "{} is damaged: its CRC-32 is {}, and {} says {}", path,
          checksum, kManifestFile, expected.crc32);
}

}  // namespace seqweave::launcher
