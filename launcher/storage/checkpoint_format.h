// The files of one checkpoint, as docs/checkpoints.md promises them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/storage/file.h"
#include "seqweave/config.h"

namespace seqweave::launcher {

constexpr int64_t kFormatVersion = 1;

constexpr const char* kManifestFile = "checkpoint.json";
constexpr const char* kModelConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kMomentsFile = "optimizer.safetensors";
constexpr const char* kStateFile = "training.json";

/// How far a run has come. Samples and dropout are functions of the seed and of these counts, so
/// there is no other random state.
struct TrainingState {
  int64_t step = 0;
  int64_t samples = 0;
  int64_t updates = 0;                 ///< The steps that were not skipped.
  std::optional<double> loss_scale{};  ///< In float16.
  int64_t data_tokens = 0;             ///< With the next, to notice other data under the same name.
  uint32_t data_crc32 = 0;

  bool operator==(const TrainingState&) const = default;
};

struct SavedRun {
  TrainingState state;
  /// The run's config, as `config::settings_of` lists it.
  std::map<std::string, std::string> settings;
};

/// The digests of the other files, by name.
using Manifest = std::map<std::string, FileDigest>;

bool is_checkpoint(const std::filesystem::path& folder);

std::string manifest_text(const Manifest& manifest);
std::string model_config_text(const Config& config);
std::string state_text(const TrainingState& state, const Config& config);

Manifest parse_manifest(std::string_view text);
SavedRun parse_state(std::string_view text);

/// Throws, naming the file, unless it is as the folder's manifest says. It reads all of the file,
/// and calls `on_progress` now and then.
void verify_file(const std::filesystem::path& folder, const std::string& name,
                 const std::function<void()>& on_progress);

}  // namespace seqweave::launcher
