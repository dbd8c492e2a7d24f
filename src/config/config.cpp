#include "seqweave/config.h"

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <system_error>

#include "src/config/attention_types.h"
#include "src/config/limits.h"
#include "src/config/path_pattern.h"
#include "src/config/resume.h"
#include "src/config/sections.h"
#include "src/config/to_json.h"

namespace seqweave {
namespace config {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxRandomBlocks = int64_t{1} << 26;

/// A number of ranks, or "auto" for unset. Null is taken only where unset is the default.
struct SizeOrAuto {
  void operator()(Section& root, std::string_view name, std::optional<int64_t>& size) const {
    if (root.is_auto(name)) {
      size.reset();
    } else if (size) {
      root.read(name, *size, int64_t{1});
    } else {
      root.read(name, size, int64_t{1});
    }
  }
  static Json write(std::optional<int64_t> size) { return size ? Json(*size) : Json("auto"); }
};

void read_timeout(Section& root, std::string_view name, double& seconds) {
  root.read_positive(name, seconds);
  root.read(name, seconds, 0.0, 1e9);
}

struct Path {
  void operator()(Section& section, std::string_view name, std::filesystem::path& value) const {
    std::string path;
    if (section.has(name)) section.read(name, path);
    if (path.find('\0') != std::string::npos) section.reject(name, "a path without zero bytes");
    // No shell expands a `~` in a file, or after `--set key=`.
    const char* home = std::getenv("HOME");
    if (home != nullptr && path.starts_with("~/")) path.replace(0, 1, home);
    value = path;
  }
  static Json write(const std::filesystem::path& value) { return value.string(); }
};

void train_keys(Keys& key, TrainConfig& train) {
  using enum Precision;
  const Choices<Precision> precisions{
      {"auto", kAuto},    {"float32", kFloat32}, {"bfloat16", kBfloat16}, {"float16", kFloat16},
      {"fp32", kFloat32}, {"bf16", kBfloat16},   {"fp16", kFloat16}};
  // Were the hinted keys merely ignored, a run would save nothing, or train the wrong model.
  key("data", train.data, Path()).hint();
  key("document_separator", train.document_separator, within(0)).hint();
  key("init_from", train.init_from, Path()).hint();
  key("seq_len", train.seq_len, within(1)).hint();
  key("kv_seq_len", train.kv_seq_len, within(1)).hint();
  key("batch_size", train.batch_size, within(1)).hint();
  key("steps", train.steps, within(0)).hint();
  key("learning_rate", train.learning_rate, within<double>(0, 1e30)).hint();
  key("seed", train.seed);
  key("dtype", train.dtype, OneOf<Precision>{precisions}).hint_unless_transformers();
  key("gradient_accumulation_steps", train.gradient_accumulation_steps, within(1));
  key("recompute", train.recompute).hint();
  key("offload", train.offload);
  key("warmup_steps", train.warmup_steps, within(0)).hint();
  key("weight_decay", train.weight_decay, within<double>(0, 1e30));
  key("max_grad_norm", train.max_grad_norm, within<double>(0, 1e30));
  key("output", train.output, Path()).hint("output(_dir)?");
  key("save_every", train.save_every, within(0)).hint();
  key("keep_checkpoints", train.keep_checkpoints, within(0)).hint();
  if (key.from == nullptr) return;
  require<ConfigError>(train.batch_size * train.seq_len <= kMaxTokensPerStep,
                       "train.batch_size x seq_len must be at most {} tokens, got {} x {}",
                       kMaxTokensPerStep, train.batch_size, train.seq_len);
  require<ConfigError>(train.batch_size * train.kv_seq_len.value_or(0) <= kMaxTokensPerStep,
                       "train.batch_size x kv_seq_len must be at most {} tokens, got {} x {}",
                       kMaxTokensPerStep, train.batch_size, train.kv_seq_len.value_or(0));
  require<ConfigError>(train.save_every == 0 || !train.output.empty(),
                       "train.save_every needs train.output, the folder to save in");
  require<ConfigError>(!train.offload || train.recompute,
                       "train.offload moves what train.recompute keeps, so set that too");
}

/// The hints are other tools' names for the same things.
void top_level_keys(Keys& key, Config& config) {
  key("sequence_parallel_size", config.sequence_parallel_size, SizeOrAuto())
      .hint(
          "(sequence|seq|context|ulysses(_sequence)?)_?parallel(ism)?_?(size|degree)?|"
          "(sp|cp|ulysses)_?(size|degree)");
  key("model_parallel_size", config.model_parallel_size, within(1))
      .hint("(model|tensor|tensor_model)_?parallel(ism)?_?(size|degree)?|(mp|tp)_?(size|degree)");
  key("data_parallel_size", config.data_parallel_size, SizeOrAuto())
      .hint("data_?parallel(ism)?_?(size|degree)?|dp_?(size|degree)");
  key("ring_size", config.ring_size, SizeOrAuto()).hint("ring(_?degree)?");
  key("timeout_seconds", config.timeout_seconds, read_timeout).hint("timeout(_?(s|sec|secs))?");
  key("sparse_attention", config.sparse_attention, SparseSection())
      .hint("(sparsity|sparse_attention|sparse)(_?config)?|sparse_?attn");
  key.section("attention", config.attention, attention_keys).hint("attention_?(config|type)|attn");
  // It depends on train.init_from, so read_model_section reads it afterwards.
  if (key.from == nullptr) key.section("model", config.model, model_keys).hint("model_?config");
  key.section("train", config.train, train_keys).hint("training|train_?config");
}

Keys written(Config config) {
  config.attention.types = given_attention_types(config);
  Keys keys;
  top_level_keys(keys, config);
  return keys;
}

/// The full name of the key of ours that an unknown top-level key stands for.
std::optional<std::string> our_name_for(const std::string& key, bool in_transformers = false) {
  static const auto kHints = [] {
    std::vector<std::pair<std::regex, Hint>> hints;
    for (const Hint& hint : written({}).hints) hints.emplace_back(hint.pattern, hint);
    return hints;
  }();
  std::string name = key.substr(0, 64);
  if (!in_transformers) {  // People vary case and separators, but Transformers does not.
    name = lower_case(name);
    std::ranges::replace(name, '-', '_');
  }
  for (const auto& [pattern, hint] : kHints) {
    if (hint.in_transformers == in_transformers && std::regex_match(name, pattern))
      return hint.ours;
  }
  return std::nullopt;
}

/// DeepSpeed's way to give model_parallel_size.
void read_tensor_parallel(Section& root, Config& config) {
  auto section = root.section("tensor_parallel");
  if (!section) return;
  int64_t size = 0;  // DeepSpeed's word for none.
  section->read("autotp_size", size, int64_t{0});
  require<ConfigError>(
      size == 0 || !root.has("model_parallel_size") || size == config.model_parallel_size,
      "tensor_parallel.autotp_size is {}, but model_parallel_size is {}", size,
      config.model_parallel_size);
  if (size > 0) config.model_parallel_size = size;
  for (const std::string& key : section->unknown_keys()) {
    require<ConfigError>(!section->near_miss(key) && !our_name_for(key),
                         "tensor_parallel.{} is not a known key; did you mean \"autotp_size\"?",
                         key);
    config.notices.push_back(fmt::format("tensor_parallel.{} is ignored", key));
  }
}

void sort_out_other_keys(const Section& root, const std::vector<std::string>& overrides,
                         Config& config) {
  const std::vector<std::string> others = root.unknown_keys();
  for (const std::string& key : others) {
    const bool was_set = std::ranges::any_of(overrides, [&](const std::string& assignment) {
      return assignment.substr(0, assignment.find_first_of(".=")) == key;
    });
    std::optional<std::string> meant = our_name_for(key);
    if (!meant) meant = root.near_miss(key);
    // A Transformers config is of use only for its sparse_attention.
    if (!meant && (was_set || !config.sparse_attention)) meant = our_name_for(key, true);
    if (meant) fail<ConfigError>("\"{}\" is not a known key; did you mean \"{}\"?", key, *meant);
    require<ConfigError>(!was_set, "\"{}\" is not a known key, so setting it has no effect", key);
  }
  if (others.empty()) return;
  config.notices.push_back(
      fmt::format("these top-level keys are ignored: {}", fmt::join(others, ", ")));
}

/// An unset shell variable leaves a path empty, which would change the run without a word.
void note_empty_paths(const Json& json, Config& config) {
  for (const auto& [key, meaning] : {std::pair{"data", "the run trains on Seqweave's manual"},
                                     {"init_from", "a new run starts from random weights"},
                                     {"output", "nothing will be saved"}}) {
    const Json::json_pointer pointer(fmt::format("/train/{}", key));
    if (!json.contains(pointer) || json[pointer] != Json("")) continue;
    config.notices.push_back(fmt::format("train.{} is empty, so {}", key, meaning));
  }
}

/// That each attention setting reaches some layer, and each layer has what it needs.
void check_attention_types(Config& config) {
  const std::vector<std::string> types = attention_types(config);
  const auto any = [&](bool AttentionType::* takes) {
    return std::ranges::any_of(
        types, [&](const std::string& type) { return attention_type(config, type).*takes; });
  };
  const bool reads_sparsity = any(&AttentionType::takes_sparsity);
  const std::string listed = fmt::format("{}", fmt::join(types, ", "));
  for (const std::string& type : types) {
    require<ConfigError>(config.sparse_attention || !attention_type(config, type).needs_sparsity,
                         "attention.type \"{}\" needs a \"sparse_attention\" section", type);
  }
  require<ConfigError>(config.attention.extras.empty() || any(&AttentionType::takes_extras),
                       "attention.extras are for plug-ins, but attention.type is {}", listed);
  require<ConfigError>(
      config.attention.kernel == Kernel::kAuto || any(&AttentionType::takes_kernel),
      "attention.kernel has no meaning for attention.type {}", listed);
  require<ConfigError>(!config.attention.top_k || any(&AttentionType::takes_top_k),
                       "attention.blocks is for the type top_k, but attention.type is {}", listed);
  const TrainConfig& train = config.train;
  require<ConfigError>(!config.sparse_attention || !reads_sparsity ||
                           train.kv_seq_len.value_or(train.seq_len) == train.seq_len,
                       "sparse_attention needs as many queries as keys, but train.seq_len is {} "
                       "and train.kv_seq_len is {}",
                       train.seq_len, train.kv_seq_len.value_or(0));
  if (config.sparse_attention && !reads_sparsity) {
    config.notices.push_back(
        fmt::format("sparse_attention is ignored, because attention.type is {}", listed));
  }
}

/// They are drawn one by one, so building the layout would take minutes to find it too large.
void check_random_blocks(const SparsityConfig& sparse, const Config& config) {
  const int64_t rows = (config.train.seq_len + sparse.block - 1) / sparse.block;
  const int64_t per_row = sparse.num_random_blocks < rows ? sparse.num_random_blocks : 0;
  const int64_t patterns = sparse.different_layout_per_head ? config.model.num_attention_heads : 1;
  require<ConfigError>(
      rows * per_row <= kMaxRandomBlocks / patterns,
      "sparse_attention.num_random_blocks {} x {} block rows x {} patterns is more "
      "than the limit of {}; use fewer, or larger blocks",
      per_row, rows, patterns, kMaxRandomBlocks);
}

/// The `model` section of a run that saved its config.
Json model_of_saved_run(const Json& saved, Section& root) {
  Section run(saved, "the saved config");
  require<ConfigError>(run.section("model").has_value(), "the saved config has no model");
  Json model = *run.find("model");
  // A pretrained model's dropout was saved there.
  auto then = run.section("attention");
  auto now = root.section("attention");
  if (then && then->has("dropout") && !(now && now->has("dropout"))) {
    model["attention_dropout"] = *then->find("dropout");
  }
  return model;
}

/// The `model` section that `train.init_from` stands for.
Json pretrained_model(Section& root, Config& config, const SavedConfig& saved) {
  const fs::path file = config.train.init_from / "config.json";
  std::error_code ignored;
  if (!fs::exists(file, ignored)) {
    const std::optional<Json> run = saved ? saved(config.train.output) : std::nullopt;
    if (run) return model_of_saved_run(*run, root);
    fail<ConfigError>(
        "train.init_from must be a model's folder or a checkpoint, such as run1/latest, but there "
        "is no {}",
        file.string());
  }
  try {
    return pretrained_model_section(load_json(file), config.notices);
  } catch (const ConfigError& error) {
    fail<ConfigError>("train.init_from: {}: {}", file.string(), error.what());
  }
}

/// A pretrained model's section, under what the job's own says.
Json model_over_pretrained(const Json& own, Json model, const Config& config) {
  if (config.attention.dropout > 0) model.erase("attention_dropout");
  Section section(own, "model");
  if (section.has("rope_parameters")) model.erase("rope_scaling");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    auto rope = section.section(key);
    for (const char* inner : {"rope_theta", "original_max_position_embeddings"}) {
      if (rope && rope->has(inner)) model.erase(inner);
    }
  }
  model.update(own);
  return model;
}

void read_model_section(Section& root, Config& config, const SavedConfig& saved) {
  Json model = root.has("model") ? *root.find("model") : Json::object();
  if (!config.train.init_from.empty()) {
    model = model_over_pretrained(model, pretrained_model(root, config, saved), config);
  }
  Section section(model, "model");
  config.model = read_model(section, config.attention);
  config.describes_model = section.has("num_attention_heads");
}

Config read_config(const Json& json, const std::vector<std::string>& overrides,
                   const SavedConfig& saved) {
  Section root(json, "");
  Config config;
  Keys keys{&root};
  top_level_keys(keys, config);
  read_tensor_parallel(root, config);
  read_model_section(root, config, saved);
  if (config.sparse_attention) check_random_blocks(*config.sparse_attention, config);
  sort_out_other_keys(root, overrides, config);
  check_attention_types(config);
  note_empty_paths(json, config);
  return config;
}

/// A relative path to read from means what lies beside the file, if anything does.
void anchor_input_paths(Json& json, const fs::path& folder) {
  for (const char* key : {"/train/data", "/train/init_from"}) {
    const Json::json_pointer pointer(key);
    if (!json.contains(pointer) || !json[pointer].is_string()) continue;
    const std::string path = json[pointer].get<std::string>();
    std::error_code error;
    if (path.empty()) continue;
    // Megatron's pair of files goes by the name that they share.
    if (fs::exists(folder / path, error) || fs::exists(folder / (path + ".idx"), error)) {
      json[pointer] = (folder / path).string();
    } else if (const fs::path pattern = pattern_for(folder) / path;
               pointer.back() == "data" && !fs::exists(path, error) &&
               !matches_of(pattern).paths.empty()) {
      json[pointer] = pattern.string();
    }
  }
}

Config read_overridden(Json json, const std::vector<std::string>& overrides,
                       const SavedConfig& saved) {
  if (json.is_object()) {
    for (const std::string& assignment : overrides) apply_override(json, assignment);
  }
  return read_config(json, overrides, saved);
}

}  // namespace

Json to_json(const Config& config) {
  return written(config).json;
}

std::vector<std::pair<std::string, std::string>> settings_of(const Json& config) {
  std::vector<std::pair<std::string, std::string>> settings;
  for (const auto& [name, value] : config.items()) {
    settings.emplace_back(name, value.is_object() ? "a section" : to_text(value));
    if (!value.is_object()) continue;
    for (const auto& [key, inner] : value.items()) {
      settings.emplace_back(fmt::format("{}.{}", name, key), to_text(inner));
    }
  }
  return settings;
}

Config load_to_resume(const fs::path& file, const std::vector<std::string>& overrides,
                      const SavedConfig& saved) {
  try {
    Json json = load_json(file);
    anchor_input_paths(json, file.parent_path());
    return read_overridden(std::move(json), overrides, saved);
  } catch (const ConfigError& error) {
    fail<ConfigError>("{}: {}", file.string(), error.what());
  }
}

}  // namespace config

Config Config::load(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  return config::load_to_resume(file, overrides, {});
}

Config Config::parse(std::string_view json, const std::vector<std::string>& overrides) {
  return config::read_overridden(config::parse_json(json), overrides, {});
}

}  // namespace seqweave
