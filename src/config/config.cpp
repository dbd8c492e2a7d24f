#include "seqweave/config.h"

#include <algorithm>
#include <fstream>
#include <regex>
#include <system_error>

#include "src/config/attention_types.h"
#include "src/config/sections.h"

namespace seqweave {
namespace config {
namespace {

namespace fs = std::filesystem;

constexpr std::streamsize kMaxFileBytes = 1 << 20;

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
      {std::regex("model_?config"), "model"}};
  std::string name = lower_case(key.substr(0, 64));
  std::ranges::replace(name, '-', '_');
  for (const auto& [pattern, ours] : kNames) {
    if (std::regex_match(name, pattern)) return ours;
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

TrainConfig read_train(Section& section, std::vector<std::string>& notices) {
  constexpr double kLargest = 1e30;
  TrainConfig train;
  std::string data;
  section.read("data", data);
  train.data = data;
  section.read("seq_len", train.seq_len, int64_t{1});
  section.read("batch_size", train.batch_size, int64_t{1});
  section.read("steps", train.steps, int64_t{0});
  section.read("learning_rate", train.learning_rate, 0.0, kLargest);
  section.read("seed", train.seed);
  section.read_choice<Precision>("dtype", train.dtype,
                                 {{"auto", Precision::kAuto},
                                  {"float32", Precision::kFloat32},
                                  {"bfloat16", Precision::kBfloat16},
                                  {"float16", Precision::kFloat16},
                                  {"fp32", Precision::kFloat32},
                                  {"bf16", Precision::kBfloat16},
                                  {"fp16", Precision::kFloat16}});
  section.read("gradient_accumulation_steps", train.gradient_accumulation_steps, int64_t{1});
  section.read("recompute", train.recompute);
  section.read("warmup_steps", train.warmup_steps, int64_t{0});
  section.read("weight_decay", train.weight_decay, 0.0, kLargest);
  section.read("max_grad_norm", train.max_grad_norm, 0.0, kLargest);
  for (const char* key : {"output", "save_every"}) {
    if (section.has(key)) {
      notices.push_back(fmt::format("train.{} is ignored: train writes no checkpoints", key));
    }
  }
  section.reject_unknown_keys();
  return train;
}

void sort_out_other_keys(const Section& root, std::vector<std::string>& notices) {
  const std::vector<std::string> others = root.unknown_keys();
  for (const std::string& key : others) {
    std::optional<std::string> meant = our_name_for(key);
    if (!meant) meant = root.near_miss(key);
    if (meant) fail<ConfigError>("\"{}\" is not a known key; did you mean \"{}\"?", key, *meant);
  }
  if (others.empty()) return;
  notices.push_back(fmt::format("these top-level keys are ignored: {}", fmt::join(others, ", ")));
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

Config read_config(const Json& json) {
  Section root(json, "");
  Config config;
  read_parallel_sizes(root, config);
  root.read_positive("timeout_seconds", config.timeout_seconds);
  root.read("timeout_seconds", config.timeout_seconds, 0.0, 1e9);
  if (auto section = root.section("attention")) config.attention = read_attention(*section);
  if (auto section = root.section("sparse_attention")) {
    config.sparse_attention = read_sparse_attention(*section);
  }
  if (auto section = root.section("model")) {
    config.model = read_model(*section, config.attention);
    config.describes_model = section->has("num_attention_heads");
  }
  if (auto section = root.section("train")) config.train = read_train(*section, config.notices);
  sort_out_other_keys(root, config.notices);
  check_attention_types(config);
  return config;
}

std::string read_file(const fs::path& file) {
  std::error_code error;
  require<ConfigError>(!fs::is_directory(file, error), "it is a folder, not a file");
  std::ifstream stream(file, std::ios::binary);
  if (!stream) fail<ConfigError>("cannot open it: {}", std::generic_category().message(errno));
  std::string text(kMaxFileBytes + 1, '\0');
  stream.read(text.data(), kMaxFileBytes + 1);
  require<ConfigError>(!stream.bad(), "cannot read it");
  require<ConfigError>(stream.gcount() <= kMaxFileBytes, "it is larger than the limit of {} bytes",
                       kMaxFileBytes);
  text.resize(stream.gcount());
  return text;
}

/// A relative `train.data` in a file means what lies beside the file, if anything does.
void anchor_data_path(Json& json, const fs::path& folder) {
  const Json::json_pointer pointer("/train/data");
  if (!json.contains(pointer) || !json[pointer].is_string()) return;
  const std::string data = json[pointer].get<std::string>();
  std::error_code error;
  if (!data.empty() && fs::exists(folder / data, error)) json[pointer] = (folder / data).string();
}

Config read_overridden(Json json, const std::vector<std::string>& overrides) {
  if (json.is_object()) {
    for (const std::string& assignment : overrides) apply_override(json, assignment);
  }
  return read_config(json);
}

}  // namespace
}  // namespace config

Config Config::load(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  try {
    config::Json json = config::parse_json(config::read_file(file));
    config::anchor_data_path(json, file.parent_path());
    return config::read_overridden(std::move(json), overrides);
  } catch (const ConfigError& error) {
    fail<ConfigError>("{}: {}", file.string(), error.what());
  }
}

Config Config::parse(std::string_view json, const std::vector<std::string>& overrides) {
  return config::read_overridden(config::parse_json(json), overrides);
}

}  // namespace seqweave
