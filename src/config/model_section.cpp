#include <array>

#include "attention/layout/block_table.h"
#include "src/config/sections.h"

namespace seqweave::config {
namespace {

/// Keys of a Transformers config that do not change what the decoder computes.
constexpr std::array kInertKeys{"_attn_implementation_autoset",
                                "_name_or_path",
                                "architectures",
                                "bos_token_id",
                                "dtype",
                                "eos_token_id",
                                "is_llama_config",
                                "max_position_embeddings",
                                "pad_token_id",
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
  if (type != Type::kDefault) section.read_positive("factor", scaling.factor);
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
  section.read("head_dim", head_dim, int64_t{1});
  require<ConfigError>(head_dim || model.hidden_size % heads == 0,
                       "model.num_attention_heads ({}) does not divide hidden_size ({}); give "
                       "head_dim",
                       heads, model.hidden_size);
  model.head_dim = head_dim.value_or(model.hidden_size / heads);
}

}  // namespace

ModelConfig read_model(Section& section, AttentionConfig& attention) {
  ModelConfig model;
  section.read("hidden_size", model.hidden_size, int64_t{1});
  section.read("num_hidden_layers", model.num_hidden_layers, int64_t{1});
  read_heads(section, model);
  model.intermediate_size = 3 * model.hidden_size;
  section.read("intermediate_size", model.intermediate_size, int64_t{1});
  section.read("vocab_size", model.vocab_size, int64_t{1});
  section.read_positive("rms_norm_eps", model.rms_norm_eps);
  section.read_positive("rope_theta", model.rope_theta);
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (auto rope = section.section(key)) read_rope(*rope, model);
  }
  section.read_positive("initializer_range", model.initializer_range);
  section.read("tie_word_embeddings", model.tie_word_embeddings);

  double dropout = 0;
  section.read("attention_dropout", dropout);
  if (dropout < 0 || dropout >= 1) section.reject("attention_dropout", "at least 0 and below 1");
  require<ConfigError>(dropout == 0 || attention.dropout == 0 || dropout == attention.dropout,
                       "model.attention_dropout is {}, but attention.dropout is {}", dropout,
                       attention.dropout);
  if (dropout > 0) attention.dropout = dropout;

  require_llama(section);
  for (const char* key : kInertKeys) section.find(key);
  section.reject_unknown_keys();
  return model;
}

}  // namespace seqweave::config
