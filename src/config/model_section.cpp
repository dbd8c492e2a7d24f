#include <array>

#include "attention/layout/block_table.h"
#include "src/config/sections.h"
#include "src/config/to_json.h"

namespace seqweave::config {
namespace {

constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxHeadDim = 1 << 12;
constexpr int64_t kMaxRows = 1 << 24;

/// Keys of a Transformers config that do not change what the decoder computes.
constexpr std::array kInertKeys{"_attn_implementation_autoset",
                                "_name_or_path",
                                "architectures",
                                "dtype",
                                "is_llama_config",
                                "pretraining_tp",
                                "torch_dtype",
                                "transformers.js_config",
                                "transformers_version",
                                "use_cache"};

/// Keys that would change it, unless they have the value that a Llama has.
void require_llama(Section& section) {
  const std::vector<std::pair<std::string_view, Json>> values{
      {"model_type", "llama"}, {"hidden_act", "silu"},      {"attention_bias", false},
      {"mlp_bias", false},     {"rope_interleaved", false}, {"partial_rotary_factor", 1}};
  for (const auto& [key, value] : values) {
    if (section.has(key) && *section.find(key) != value) {
      section.reject(key, fmt::format("{} for this decoder", value.dump()));
    }
  }
}

void read_rope(Section& section, ModelConfig& model) {
  enum class Type : uint8_t { kDefault, kLinear, kLlama3 };
  Type type = Type::kDefault;
  for (const char* key : {"type", "rope_type"}) {
    section.read_choice<Type>(
        key, type,
        {{"default", Type::kDefault}, {"linear", Type::kLinear}, {"llama3", Type::kLlama3}});
  }
  section.read_positive("rope_theta", model.rope_theta);
  RopeScaling& scaling = model.rope_scaling;
  if (type != Type::kDefault) {
    require<ConfigError>(section.has("factor"), "linear and llama3 rope scaling need a factor");
    section.read_positive("factor", scaling.factor);
  }
  if (type == Type::kLlama3) {
    section.read("original_max_position_embeddings", scaling.original_max_position_embeddings,
                 int64_t{1});
    section.read_positive("low_freq_factor", scaling.low_freq_factor);
    section.read_positive("high_freq_factor", scaling.high_freq_factor);
    require<ConfigError>(scaling.original_max_position_embeddings &&
                             scaling.low_freq_factor < scaling.high_freq_factor,
                         "llama3 rope scaling needs original_max_position_embeddings, and a "
                         "low_freq_factor below high_freq_factor");
  }
  section.reject_unknown_keys();
}

void read_heads(Section& section, ModelConfig& model) {
  section.read("num_attention_heads", model.num_attention_heads, int64_t{1}, layout::kMaxHeads);
  const int64_t heads = model.num_attention_heads;
  std::optional<int64_t> kv_heads;
  section.read("num_key_value_heads", kv_heads, int64_t{1});
  model.num_key_value_heads = kv_heads.value_or(heads);
  require<ConfigError>(heads % model.num_key_value_heads == 0,
                       "model.num_key_value_heads ({}) must divide num_attention_heads ({})",
                       model.num_key_value_heads, heads);
  std::optional<int64_t> head_dim;
  section.read("head_dim", head_dim, int64_t{1}, kMaxHeadDim);
  require<ConfigError>(head_dim || model.hidden_size % heads == 0,
                       "model.num_attention_heads ({}) does not divide hidden_size ({}); give "
                       "head_dim",
                       heads, model.hidden_size);
  model.head_dim = head_dim.value_or(model.hidden_size / heads);
  require<ConfigError>(model.head_dim <= kMaxHeadDim,
                       "model.hidden_size / num_attention_heads must be at most {}, got {}",
                       kMaxHeadDim, model.head_dim);
}

/// Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 puts both in `rope_parameters`.
void read_rotary(Section& section, ModelConfig& model) {
  section.read_positive("rope_theta", model.rope_theta);
  const double theta = model.rope_theta;
  require<ConfigError>(!section.has("rope_scaling") || !section.has("rope_parameters"),
                       "model has both rope_scaling and rope_parameters; keep one");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (auto rope = section.section(key)) read_rope(*rope, model);
    require<ConfigError>(!section.has("rope_theta") || model.rope_theta == theta,
                         "model.rope_theta is {}, but model.{}.rope_theta is {}; keep one", theta,
                         key, model.rope_theta);
  }
}

void read_token_ids(Section& section, ModelConfig& model) {
  section.read("bos_token_id", model.bos_token_id);
  section.read("pad_token_id", model.pad_token_id);
  if (!section.has("eos_token_id")) return;
  if (section.find("eos_token_id")->is_array()) {
    section.read("eos_token_id", model.eos_token_ids);
  } else {
    section.read("eos_token_id", model.eos_token_ids.emplace_back());
  }
}

ModelConfig read_known_keys(Section& section, AttentionConfig& attention) {
  ModelConfig model;
  section.read("hidden_size", model.hidden_size, int64_t{1}, kMaxWidth);
  section.read("num_hidden_layers", model.num_hidden_layers, int64_t{1}, kMaxLayers);
  read_heads(section, model);
  model.intermediate_size = 3 * model.hidden_size;
  section.read("intermediate_size", model.intermediate_size, int64_t{1}, kMaxRows);
  section.read("vocab_size", model.vocab_size, int64_t{1}, kMaxRows);
  section.read_positive("rms_norm_eps", model.rms_norm_eps);
  read_rotary(section, model);
  section.read_positive("initializer_range", model.initializer_range);
  section.read("tie_word_embeddings", model.tie_word_embeddings);
  section.read("max_position_embeddings", model.max_position_embeddings, int64_t{1});
  read_token_ids(section, model);

  double dropout = 0;
  section.read("attention_dropout", dropout);
  if (dropout < 0 || dropout >= 1) section.reject("attention_dropout", "at least 0 and below 1");
  require<ConfigError>(dropout == 0 || attention.dropout == 0 || dropout == attention.dropout,
                       "model.attention_dropout is {}, but attention.dropout is {}", dropout,
                       attention.dropout);
  if (dropout > 0) attention.dropout = dropout;

  require_llama(section);
  for (const char* key : kInertKeys) section.find(key);
  return model;
}

}  // namespace

ModelConfig read_model(Section& section, AttentionConfig& attention) {
  ModelConfig model = read_known_keys(section, attention);
  section.reject_unknown_keys();
  return model;
}

Json pretrained_model_section(const Json& llama, std::vector<std::string>& notices) {
  Section section(llama, "");
  require<ConfigError>(section.has("model_type"), "it has no model_type, which must be \"llama\"");
  require_llama(section);
  for (const char* key : {"quantization_config", "auto_map"}) {
    if (section.has(key)) section.reject(key, "absent: train takes only a plain Llama");
  }
  AttentionConfig attention;
  Json model = to_json(read_known_keys(section, attention));
  model["attention_dropout"] = attention.dropout;
  if (const std::vector<std::string> others = section.unknown_keys(); !others.empty()) {
    notices.push_back(
        fmt::format("these keys of the pretrained model's config.json are ignored: {}",
                    fmt::join(others, ", ")));
  }
  return model;
}

}  // namespace seqweave::config
