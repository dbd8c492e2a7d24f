#include "seqweave/config.h"

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <system_error>

#include "src/config/attention_types.h"
#include "src/config/names.h"
#include "src/config/sections.h"

namespace seqweave {
namespace config {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxTokensPerStep = int64_t{1} << 32;
constexpr int64_t kMaxRandomBlocks = int64_t{1} << 26;

/// The key of ours that another tool's name for the same thing stands for.
std::optional<std::string> our_name_for(const std::string& key) {
  static const std::vector<std::pair<std::regex, const char*>> kNames{
      {std::regex("(sequence|seq|context|ulysses(_sequence)?)_?parallel(ism)?_?(size|degree)?|"
                  "(sp|cp|ulysses)_?(size|degree)"),
       "sequence_parallel_size"},
      {std::regex(
           "(model|tensor|tensor_model)_?parallel(ism)?_?(size|degree)?|(mp|tp)_?(size|degree)"),
       "model_parallel_size"},
      {std::regex("data_?parallel(ism)?_?(size|degree)?|dp_?(size|degree)"), "data_parallel_size"},
      {std::regex("ring(_?degree)?"), "ring_size"},
      {std::regex("timeout(_?(s|sec|secs))?"), "timeout_seconds"},
      {std::regex("(sparsity|sparse_attention|sparse)(_?config)?|sparse_?attn"),
       "sparse_attention"},
      {std::regex("attention_?(config|type)|attn"), "attention"},
      {std::regex("training|train_?config"), "train"},
      // Were these merely ignored, a run would save nothing, or train the wrong model.
      {std::regex("output(_dir)?"), "train.output"},
      {std::regex("data|document_separator|init_from|seq_len|batch_size|steps|learning_rate|"
                  "warmup_steps|recompute|save_every|keep_checkpoints"),
       "train.$&"},
      {std::regex("causal|window|softcap|deterministic|kernel"), "attention.$&"},
      {std::regex("model_?config"), "model"}};
  std::string name = lower_case(key.substr(0, 64));
  std::ranges::replace(name, '-', '_');
  for (const auto& [pattern, ours] : kNames) {
    if (std::smatch match; std::regex_match(name, match, pattern)) return match.format(ours);
  }
  return std::nullopt;
}

void read_parallel_sizes(Section& root, Config& config) {
  if (root.is_auto("sequence_parallel_size")) {
    config.sequence_parallel_size.reset();
  } else {
    root.read("sequence_parallel_size", config.sequence_parallel_size.emplace(1), int64_t{1});
  }
  if (!root.is_auto("data_parallel_size")) {
    root.read("data_parallel_size", config.data_parallel_size, int64_t{1});
  }
  root.read("model_parallel_size", config.model_parallel_size, int64_t{1});
  if (auto tensor_parallel = root.section("tensor_parallel")) {
    int64_t size = 0;  // DeepSpeed's word for none.
    tensor_parallel->read("autotp_size", size, int64_t{0});
    require<ConfigError>(
        size == 0 || !root.has("model_parallel_size") || size == config.model_parallel_size,
        "tensor_parallel.autotp_size is {}, but model_parallel_size is {}", size,
        config.model_parallel_size);
    if (size > 0) config.model_parallel_size = size;
    for (const std::string& key : tensor_parallel->unknown_keys()) {
      require<ConfigError>(!tensor_parallel->near_miss(key) && !our_name_for(key),
                           "tensor_parallel.{} is not a known key; did you mean \"autotp_size\"?",
                           key);
      config.notices.push_back(fmt::format("tensor_parallel.{} is ignored", key));
    }
  }
  if (!root.is_auto("ring_size")) root.read("ring_size", config.ring_size, int64_t{1});
}

AttentionConfig::Extra read_extra(Section& extras, const std::string& key) {
  const Json& json = *extras.find(key);
  AttentionConfig::Extra extra = std::vector<double>();
  if (json.is_boolean()) extra = false;
  if (json.is_number_integer()) extra = int64_t{0};
  if (json.is_number_float()) extra = 0.0;
  if (json.is_string()) extra = std::string();
  if (json.is_object() || json.is_null()) {
    extras.reject(key, "true, false, a number, text or a list of numbers");
  }
  std::visit([&](auto& value) { extras.read(key, value); }, extra);
  return extra;
}

AttentionConfig read_attention(Section& section) {
  AttentionConfig attention;
  if (const Json* type = section.find("type"); type != nullptr && type->is_array()) {
    section.read("type", attention.types);
    if (attention.types.empty()) section.reject("type", "a name or a list of names");
  } else if (type != nullptr) {
    section.read("type", attention.types.emplace_back());
  }
  section.read("causal", attention.causal);
  if (section.has("scale")) section.read_positive("scale", attention.scale.emplace());
  section.read("window", attention.window, int64_t{1}, std::numeric_limits<int64_t>::max());
  section.read("dropout", attention.dropout);
  if (attention.dropout < 0 || attention.dropout >= 1) {
    section.reject("dropout", "at least 0 and below 1");
  }
  section.read("softcap", attention.softcap, 1e-6, 1e30);
  section.read("deterministic", attention.deterministic);
  Choices<Kernel> kernels;
  for (const Kernel kernel : {Kernel::kAuto, Kernel::kTiled, Kernel::kPortable,
                              Kernel::kFlashAttention, Kernel::kCudnn, Kernel::kHopper}) {
    kernels.emplace_back(kernel_name(kernel), kernel);
  }
  section.read_choice("kernel", attention.kernel, kernels);
  if (auto extras = section.section("extras")) {
    for (const std::string& key : extras->keys()) attention.extras[key] = read_extra(*extras, key);
  }
  section.reject_unknown_keys();
  return attention;
}

/// No shell expands a `~` in a file, or after `--set key=`.
fs::path read_path(Section& section, std::string_view key) {
  std::string path;
  if (section.has(key)) section.read(key, path);
  if (path.find('\0') != std::string::npos) section.reject(key, "a path without zero bytes");
  const char* home = std::getenv("HOME");
  if (home != nullptr && path.starts_with("~/")) path.replace(0, 1, home);
  return path;
}

void read_checkpoint_keys(Section& section, TrainConfig& train) {
  train.output = read_path(section, "output");
  section.read("save_every", train.save_every, int64_t{0});
  section.read("keep_checkpoints", train.keep_checkpoints, int64_t{0});
  require<ConfigError>(train.save_every == 0 || !train.output.empty(),
                       "train.save_every needs train.output, the folder to save in");
}

TrainConfig read_train(Section& section) {
  constexpr double kLargest = 1e30;
  TrainConfig train;
  train.data = read_path(section, "data");
  section.read("document_separator", train.document_separator, int64_t{0});
  train.init_from = read_path(section, "init_from");
  section.read("seq_len", train.seq_len, int64_t{1});
  section.read("batch_size", train.batch_size, int64_t{1});
  require<ConfigError>(train.batch_size * train.seq_len <= kMaxTokensPerStep,
                       "train.batch_size x seq_len must be at most {} tokens, got {} x {}",
                       kMaxTokensPerStep, train.batch_size, train.seq_len);
  section.read("steps", train.steps, int64_t{0});
  section.read("learning_rate", train.learning_rate, 0.0, kLargest);
  section.read("seed", train.seed);
  section.read_choice("dtype", train.dtype, precision_names());
  section.read("gradient_accumulation_steps", train.gradient_accumulation_steps, int64_t{1});
  section.read("recompute", train.recompute);
  section.read("warmup_steps", train.warmup_steps, int64_t{0});
  section.read("weight_decay", train.weight_decay, 0.0, kLargest);
  section.read("max_grad_norm", train.max_grad_norm, 0.0, kLargest);
  read_checkpoint_keys(section, train);
  section.reject_unknown_keys();
  return train;
}

/// A Transformers config has these at its top level. It is of use only for its sparse_attention.
std::optional<std::string> our_name_for_model_key(const std::string& key) {
  if (key == "dtype") return "train.dtype";
  if (key == "hidden_size" || key == "num_attention_heads" || key == "num_hidden_layers") {
    return "model." + key;
  }
  return std::nullopt;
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
    if (!meant && (was_set || !config.sparse_attention)) meant = our_name_for_model_key(key);
    if (meant) fail<ConfigError>("\"{}\" is not a known key; did you mean \"{}\"?", key, *meant);
    require<ConfigError>(!was_set, "\"{}\" is not a known key, so setting it has no effect", key);
  }
  if (others.empty()) return;
  config.notices.push_back(
      fmt::format("these top-level keys are ignored: {}", fmt::join(others, ", ")));
}

/// That each attention setting reaches some layer, and each layer has what it needs.
void check_attention_types(Config& config) {
  const std::vector<std::string> types = attention_types(config);
  const auto any = [&](auto takes) { return std::ranges::any_of(types, takes); };
  const std::string listed = fmt::format("{}", fmt::join(types, ", "));
  require<ConfigError>(config.sparse_attention || std::ranges::count(types, "block_sparse") == 0,
                       "attention.type \"block_sparse\" needs a \"sparse_attention\" section");
  require<ConfigError>(config.attention.extras.empty() || any(takes_extras),
                       "attention.extras are for plug-ins, but attention.type is {}", listed);
  require<ConfigError>(config.attention.kernel == Kernel::kAuto || any(takes_kernel),
                       "attention.kernel has no meaning for attention.type {}", listed);
  if (config.sparse_attention && !any(takes_sparsity)) {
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

/// The config.json in `train.init_from`, under what the job's own `model` section says.
Json model_over_pretrained(const Json& own, Config& config) {
  const fs::path file = config.train.init_from / "config.json";
  std::error_code ignored;
  require<ConfigError>(fs::exists(file, ignored),
                       "train.init_from must be a model's folder or a checkpoint, such as "
                       "run1/latest, but there is no {}",
                       file.string());
  Json model;
  try {
    model = pretrained_model_section(load_json(file), config.notices);
  } catch (const ConfigError& error) {
    fail<ConfigError>("train.init_from: {}: {}", file.string(), error.what());
  }
  if (config.attention.dropout > 0) model.erase("attention_dropout");
  Section section(own, "model");
  if (section.has("rope_parameters")) model.erase("rope_scaling");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (auto rope = section.section(key); rope && rope->has("rope_theta"))
      model.erase("rope_theta");
  }
  model.update(own);
  return model;
}

void read_model_section(Section& root, Config& config) {
  Json model = root.has("model") ? *root.find("model") : Json::object();
  if (!config.train.init_from.empty()) model = model_over_pretrained(model, config);
  Section section(model, "model");
  config.model = read_model(section, config.attention);
  config.describes_model = section.has("num_attention_heads");
}

Config read_config(const Json& json, const std::vector<std::string>& overrides) {
  Section root(json, "");
  Config config;
  read_parallel_sizes(root, config);
  root.read_positive("timeout_seconds", config.timeout_seconds);
  root.read("timeout_seconds", config.timeout_seconds, 0.0, 1e9);
  if (auto section = root.section("attention")) config.attention = read_attention(*section);
  if (auto section = root.section("sparse_attention")) {
    config.sparse_attention = read_sparse_attention(*section);
  }
  if (auto section = root.section("train")) config.train = read_train(*section);
  read_model_section(root, config);
  if (config.sparse_attention) check_random_blocks(*config.sparse_attention, config);
  sort_out_other_keys(root, overrides, config);
  check_attention_types(config);
  return config;
}

/// A relative path to read from means what lies beside the file, if anything does.
void anchor_input_paths(Json& json, const fs::path& folder) {
  for (const char* key : {"/train/data", "/train/init_from"}) {
    const Json::json_pointer pointer(key);
    if (!json.contains(pointer) || !json[pointer].is_string()) continue;
    const std::string path = json[pointer].get<std::string>();
    std::error_code error;
    if (!path.empty() && fs::exists(folder / path, error)) json[pointer] = (folder / path).string();
  }
}

Config read_overridden(Json json, const std::vector<std::string>& overrides) {
  if (json.is_object()) {
    for (const std::string& assignment : overrides) apply_override(json, assignment);
  }
  return read_config(json, overrides);
}

}  // namespace
}  // namespace config

Config Config::load(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  try {
    config::Json json = config::load_json(file);
    config::anchor_input_paths(json, file.parent_path());
    return config::read_overridden(std::move(json), overrides);
  } catch (const ConfigError& error) {
    fail<ConfigError>("{}: {}", file.string(), error.what());
  }
}

Config Config::parse(std::string_view json, const std::vector<std::string>& overrides) {
  return config::read_overridden(config::parse_json(json), overrides);
}

}  // namespace seqweave
