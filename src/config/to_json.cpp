#include "src/config/to_json.h"

#include <algorithm>

#include "src/config/attention_types.h"
#include "src/config/names.h"

namespace seqweave::config {
namespace {

template <class Value>
Json value_or(const std::optional<Value>& value, const Json& unset = nullptr) {
  return value ? Json(*value) : unset;
}

template <class Value>
std::string_view name_of(const Value& value, const Choices<Value>& choices) {
  return std::ranges::find(choices, value, &Choices<Value>::value_type::second)->first;
}

Json attention_json(const Config& config) {
  const AttentionConfig& attention = config.attention;
  Json extras = Json::object();
  for (const auto& [name, extra] : attention.extras) {
    extras[name] = std::visit([](const auto& value) { return Json(value); }, extra);
  }
  return {{"type", attention_types(config)},
          {"causal", value_or(attention.causal)},
          {"scale", value_or(attention.scale)},
          {"window", value_or(attention.window)},
          {"dropout", attention.dropout},
          {"softcap", value_or(attention.softcap)},
          {"deterministic", value_or(attention.deterministic)},
          {"kernel", kernel_name(attention.kernel)},
          {"extras", extras}};
}

Json sparse_json(const SparsityConfig& sparse) {
  const bool unidirectional = sparse.unidirectional.value_or(sparse.mode == SparsityMode::kLocal);
  return {{"mode", name_of(sparse.mode, mode_names())},
          {"block", sparse.block},
          {"seed", sparse.seed},
          {"num_heads", value_or(sparse.num_heads)},
          {"head_numbering", name_of(sparse.head_numbering, head_numbering_names())},
          {"attention", name_of(std::optional(unidirectional), direction_names())},
          {"different_layout_per_head", sparse.different_layout_per_head},
          {"horizontal_global_attention", sparse.horizontal_global_attention},
          {"num_local_blocks", sparse.num_local_blocks},
          {"num_global_blocks", sparse.num_global_blocks},
          {"num_different_global_patterns", sparse.num_different_global_patterns},
          {"num_random_blocks", sparse.num_random_blocks},
          {"local_window_blocks", sparse.local_window_blocks},
          {"global_block_indices", sparse.global_block_indices},
          {"global_block_end_indices", value_or(sparse.global_block_end_indices)},
          {"num_sliding_window_blocks", sparse.num_sliding_window_blocks}};
}

Json rope_json(const RopeScaling& scaling) {
  if (scaling.original_max_position_embeddings) {
    return {{"rope_type", "llama3"},
            {"factor", scaling.factor},
            {"original_max_position_embeddings", *scaling.original_max_position_embeddings},
            {"low_freq_factor", scaling.low_freq_factor},
            {"high_freq_factor", scaling.high_freq_factor}};
  }
  if (scaling.factor == 1) return nullptr;
  return {{"rope_type", "linear"}, {"factor", scaling.factor}};
}

Json train_json(const TrainConfig& train) {
  return {{"data", train.data.string()},
          {"document_separator", value_or(train.document_separator)},
          {"init_from", train.init_from.string()},
          {"seq_len", train.seq_len},
          {"batch_size", train.batch_size},
          {"steps", train.steps},
          {"learning_rate", train.learning_rate},
          {"seed", train.seed},
          {"dtype", name_of(train.dtype, precision_names())},
          {"gradient_accumulation_steps", train.gradient_accumulation_steps},
          {"recompute", train.recompute},
          {"warmup_steps", train.warmup_steps},
          {"weight_decay", train.weight_decay},
          {"max_grad_norm", train.max_grad_norm},
          {"output", train.output.string()},
          {"save_every", train.save_every},
          {"keep_checkpoints", train.keep_checkpoints}};
}

}  // namespace

Json to_json(const ModelConfig& model) {
  const std::vector<int64_t>& ends = model.eos_token_ids;
  const Json end_list = ends.empty() ? Json() : Json(ends);
  return {{"hidden_size", model.hidden_size},
          {"num_hidden_layers", model.num_hidden_layers},
          {"num_attention_heads", model.num_attention_heads},
          {"num_key_value_heads", model.num_key_value_heads},
          {"head_dim", model.head_dim},
          {"intermediate_size", model.intermediate_size},
          {"vocab_size", model.vocab_size},
          {"rms_norm_eps", model.rms_norm_eps},
          {"rope_theta", model.rope_theta},
          {"rope_scaling", rope_json(model.rope_scaling)},
          {"initializer_range", model.initializer_range},
          {"tie_word_embeddings", model.tie_word_embeddings},
          {"max_position_embeddings", value_or(model.max_position_embeddings)},
          {"bos_token_id", value_or(model.bos_token_id)},
          {"eos_token_id", ends.size() == 1 ? Json(ends.front()) : end_list},
          {"pad_token_id", value_or(model.pad_token_id)}};
}

Json to_json(const Config& config) {
  const std::optional<SparsityConfig>& sparse = config.sparse_attention;
  return {{"sequence_parallel_size", value_or(config.sequence_parallel_size, "auto")},
          {"model_parallel_size", config.model_parallel_size},
          {"data_parallel_size", value_or(config.data_parallel_size, "auto")},
          {"ring_size", value_or(config.ring_size, "auto")},
          {"timeout_seconds", config.timeout_seconds},
          {"sparse_attention", sparse ? sparse_json(*sparse) : Json()},
          {"attention", attention_json(config)},
          {"model", to_json(config.model)},
          {"train", train_json(config.train)}};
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

}  // namespace seqweave::config
