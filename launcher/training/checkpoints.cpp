#include "launcher/training/checkpoints.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/agreement.h"
#include "launcher/model/weights.h"
#include "launcher/runtime/watchdog.h"
#include "src/config/to_json.h"
#include "support/check.h"

namespace seqweave::launcher {
namespace {

namespace fs = std::filesystem;

FileDigest write_text(const fs::path& path, std::string_view text) {
  NewFile file(path);
  file.append(text);
  return file.finish();
}

void verify_checkpoint(const fs::path& checkpoint, bool has_older) {
  try {
    for (const char* name : {kStateFile, kModelConfigFile, kWeightsFile, kMomentsFile}) {
      verify_file(checkpoint, name, watchdog::progress);
    }
  } catch (const Error& error) {
    fail("cannot resume: {}{}", error.what(),
         has_older ? fmt::format(". To resume from the checkpoint before it, move {} away",
                                 checkpoint.string())
                   : "");
  }
}

/// Whether a run that changes the setting midway no longer has the losses of one that does not.
bool shapes_the_losses(const std::string& key, const Config& config) {
  if (key == "model_parallel_size") {
    return config.sparse_attention &&
           config.sparse_attention->head_numbering == HeadNumbering::kPerModelRank;
  }
  constexpr std::array kHarmless{"train.steps",           "train.output",    "train.save_every",
                                 "train.init_from",       "train.recompute", "train.offload",
                                 "train.keep_checkpoints"};
  return (key == "sparse_attention" || key.find('.') != std::string::npos) &&
         std::ranges::count(kHarmless, key) == 0;
}

bool shapes_the_weights(const std::string& key) {
  constexpr std::array kKeys{
      "model.hidden_size",         "model.num_hidden_layers",  "model.num_attention_heads",
      "model.num_key_value_heads", "model.head_dim",           "model.intermediate_size",
      "model.vocab_size",          "model.tie_word_embeddings"};
  return std::ranges::count(kKeys, key) > 0;
}

/// What a Llama config has no place for.
bool shapes_the_scores(const std::string& key) {
  // Listed this way round, so that a new option counts.
  constexpr std::array kOthers{"attention.type", "attention.dropout", "attention.kernel",
                               "attention.deterministic", "attention.extras"};
  return key.starts_with("sparse_attention") ||
         (key.starts_with("attention.") && std::ranges::count(kOthers, key) == 0);
}

SavedRun read_state(const fs::path& checkpoint) {
  const MappedFile text(checkpoint / kStateFile);
  return naming(checkpoint / kStateFile, [&] { return parse_state(text.bytes()); });
}

/// A sentence for each key whose value differs.
std::vector<std::pair<std::string, std::string>> changed_settings(const fs::path& checkpoint,
                                                                  const SavedRun& saved,
                                                                  const Config& config) {
  std::vector<std::pair<std::string, std::string>> changes;
  for (const auto& [key, now] : config::settings_of(config::to_json(config))) {
    const auto then = saved.settings.find(key);
    if (then == saved.settings.end() || then->second == now) continue;
    changes.emplace_back(key, fmt::format("{} is {}, but {} was trained with {}", key, now,
                                          checkpoint.string(), then->second));
  }
  return changes;
}

}  // namespace

Checkpoints::Checkpoints(Config config, Mesh mesh, Communicator everyone, bool resume)
    : config_(std::move(config)), mesh_(std::move(mesh)), everyone_(std::move(everyone)) {
  const fs::path& output = config_.train.output;
  on_first_rank([&] {
    try {
      require(!resume || fs::is_directory(output), "there is no folder {} to resume from",
              fs::absolute(output).string());
      if (is_checkpoint(output)) {
        fail("{} is a checkpoint; name the run's folder, {}", output.string(),
             fs::canonical(output).parent_path().string());
      }
      folder_.emplace(output);
      const std::vector<fs::path> old = checkpoints_in(output);
      if (resume || old.empty()) return;
      fail("{} is from an earlier run; continue that with --resume, or name another folder",
           old.back().string());
    } catch (const std::runtime_error& error) {
      fail<ConfigError>("train.output: {}", error.what());
    }
  });
}

std::optional<TrainingState> Checkpoints::restore(const RunTensors& tensors,
                                                  const Report& report) const {
  const fs::path& output = config_.train.output;
  std::vector<fs::path> all;
  comm::agree(everyone_, "finding the checkpoint", [&](comm::Proposal& proposal) {
    if (fs::is_directory(output)) all = checkpoints_in(output);
    proposal.add("the newest checkpoint in train.output, which all must see",
                 all.empty() ? "none" : all.back().filename().string());
  });
  if (all.empty()) {
    report.warn(
        fmt::format("{} has no checkpoint yet, so the run starts at step 1", output.string()));
    return std::nullopt;
  }

  const fs::path& checkpoint = all.back();
  TrainingState state;
  comm::agree(everyone_, "reading the checkpoint", [&](comm::Proposal& /*proposal*/) {
    verify_checkpoint(checkpoint, /*has_older=*/all.size() > 1);
    const SavedRun saved = read_state(checkpoint);
    for (const auto& [key, change] : changed_settings(checkpoint, saved, config_)) {
      require<ConfigError>(!shapes_the_weights(key), "cannot resume: {}", change);
      if (shapes_the_losses(key, config_)) report.warn(change);
    }
    state = saved.state;
    const TensorFiles weights({checkpoint / kWeightsFile});
    naming(checkpoint / kWeightsFile, [&] { load_weights(tensors.weights, weights); });
    const TensorFiles moments({checkpoint / kMomentsFile});
    naming(checkpoint / kMomentsFile, [&] { load_weights(tensors.moments, moments); });
  });
  report.say(fmt::format("resumed from {}", checkpoint.string()));
  return state;
}

void Checkpoints::save(const RunTensors& tensors, const TrainingState& state,
                       const Report& report) const {
  watchdog::begin(fmt::format("saving step {}", state.step));
  fs::path draft;
  on_first_rank([&] { draft = folder_.value().begin_draft(); });
  Manifest manifest;
  manifest[kWeightsFile] = write_tensors(draft / kWeightsFile, tensors.weights);
  manifest[kMomentsFile] = write_tensors(draft / kMomentsFile, tensors.moments);
  on_first_rank([&] {
    manifest[kModelConfigFile] = write_text(draft / kModelConfigFile, model_config_text(config_));
    manifest[kStateFile] = write_text(draft / kStateFile, state_text(state, config_));
    write_text(draft / kManifestFile, manifest_text(manifest));
    report.say(fmt::format("saved {}", folder_.value().commit_draft(state.step).string()));
  });
}

void Checkpoints::prune(const Report& report) const {
  if (const int64_t keep = config_.train.keep_checkpoints; keep > 0) {
    on_first_rank([&] {
      for (const std::string& failure : folder_.value().remove_all_but_newest(keep)) {
        report.warn(failure);
      }
    });
  }
}

void Checkpoints::on_first_rank(const std::function<void()>& work) const {
  comm::agree(everyone_, "checkpointing", [&](comm::Proposal& /*proposal*/) {
    if (everyone_.rank() == 0) work();
  });
  watchdog::progress();
}

// A tensor at a time, so that the host holds only one, and nobody waits for a whole file.
FileDigest Checkpoints::write_tensors(const fs::path& file,
                                      const std::vector<Parameter>& tensors) const {
  std::optional<NewFile> out;
  on_first_rank([&] {
    std::vector<std::pair<std::string, Shape>> shapes;
    shapes.reserve(tensors.size());
    for (const Parameter& tensor : tensors) shapes.emplace_back(tensor.name, tensor.whole_shape);
    out.emplace(file).append(safetensors_header(shapes));
  });
  for (const Parameter& tensor : tensors) {
    at::Tensor whole;
    if (mesh_.replicas().rank() == 0) whole = gather_whole(tensor, mesh_.model());
    on_first_rank([&] {
      require(whole.isfinite().all().item<bool>(),
              "{} is not finite, so nothing was saved; try a lower train.learning_rate",
              tensor.name);
      out.value().append({static_cast<const char*>(whole.const_data_ptr()), whole.nbytes()});
    });
  }
  FileDigest digest;
  on_first_rank([&] { digest = out.value().finish(); });
  return digest;
}

std::optional<TrainingState> newest_state(const fs::path& output) {
  try {
    const std::vector<fs::path> all = checkpoints_in(output);
    return all.empty() ? std::nullopt : std::optional(read_state(all.back()).state);
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

std::optional<config::Json> newest_config(const fs::path& output) {
  try {
    const std::vector all =
        fs::is_directory(output) ? checkpoints_in(output) : std::vector<fs::path>();
    if (all.empty()) return std::nullopt;
    verify_file(all.back(), kStateFile, [] {});
    return std::make_optional(
        config::load_json(all.back() / kStateFile).value("config", config::Json()));
  } catch (const std::runtime_error& error) {
    fail<ConfigError>("cannot resume: {}", error.what());
  }
}

void load_pretrained(const fs::path& folder, const std::vector<Parameter>& weights) {
  try {
    if (fs::exists(folder / kManifestFile)) verify_file(folder, kWeightsFile, watchdog::progress);
    const TensorFiles files = TensorFiles::of_model(folder);
    naming(folder, [&] { load_weights(weights, files); });
  } catch (const Error& error) {
    fail<ConfigError>("train.init_from: {}", error.what());
  }
}

void warn_of_other_attention(const Config& config, const Report& report) {
  const fs::path& folder = config.train.init_from;
  if (!is_checkpoint(folder)) return;
  for (const auto& [key, change] : changed_settings(folder, read_state(folder), config)) {
    if (shapes_the_scores(key)) report.warn(change);
  }
}

}  // namespace seqweave::launcher
