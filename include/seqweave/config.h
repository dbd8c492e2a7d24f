#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "seqweave/kernel.h"
#include "seqweave/sparsity.h"
#include "seqweave/top_k.h"
#include "seqweave/window.h"

namespace seqweave {

/// The `attention` section.
struct AttentionConfig {
  using Extra = std::variant<bool, int64_t, double, std::string, std::vector<double>>;

  /// Cycled over the layers. Empty means `block_sparse` with a sparse section, else `top_k` if that
  /// is set, else `flash`.
  std::vector<std::string> types{};
  std::optional<bool> causal{};
  std::optional<double> scale{};
  std::optional<int64_t> window{};
  double dropout = 0;
  Kernel kernel = Kernel::kAuto;
  std::map<std::string, Extra> extras{};
  std::optional<double> softcap{};
  std::optional<bool> deterministic{};
  std::optional<WindowSides> window_sides{};  ///< From a `window` that is a pair.
  std::optional<TopK> top_k{};                ///< From `blocks`, `query_block` and `key_block`.
};

/// Transformers' `linear` and `llama3` scaling of the rotary frequencies.
struct RopeScaling {
  double factor = 1;
  /// Set for `llama3`, which scales only the wavelengths that are long for this context.
  std::optional<int64_t> original_max_position_embeddings{};
  double low_freq_factor = 1;
  double high_freq_factor = 4;
};

/// The `model` section, with the names of a Transformers Llama config.
struct ModelConfig {
  int64_t hidden_size = 128;
  int64_t num_hidden_layers = 2;
  int64_t num_attention_heads = 8;
  int64_t num_key_value_heads = 8;
  int64_t head_dim = 16;
  int64_t intermediate_size = 384;
  int64_t vocab_size = 256;
  double rms_norm_eps = 1e-6;
  double rope_theta = 10000;
  RopeScaling rope_scaling{};
  double initializer_range = 0.02;
  bool tie_word_embeddings = false;
  // These change no result. A checkpoint's config.json hands them on to Transformers.
  std::optional<int64_t> max_position_embeddings{};
  std::optional<int64_t> bos_token_id{};
  std::vector<int64_t> eos_token_ids{};
  std::optional<int64_t> pad_token_id{};
  /// The head dim of the values. Unset means `head_dim`, and `train` takes no other.
  std::optional<int64_t> v_head_dim{};
};

/// `kAuto` is bfloat16 on a GPU that has it, and float32 elsewhere.
enum class Precision { kAuto, kFloat32, kBfloat16, kFloat16 };

/// The `train` section.
struct TrainConfig {
  std::filesystem::path data{};
  int64_t seq_len = 512;
  int64_t batch_size = 4;  ///< Samples per optimiser step, over all ranks.
  int64_t steps = 100;
  double learning_rate = 1e-3;
  int64_t seed = 0;
  Precision dtype = Precision::kFloat32;
  int64_t gradient_accumulation_steps = 1;
  bool recompute = false;
  int64_t warmup_steps = 0;
  double weight_decay = 0.01;
  double max_grad_norm = 1;
  std::filesystem::path output{};  ///< The folder for checkpoints. Empty for none.
  int64_t save_every = 0;          ///< 0 saves only at the end and on a signal.
  /// A Transformers Llama folder whose weights the model starts from.
  std::filesystem::path init_from{};
  /// The token that ends a document. Unset, a sample is one document.
  std::optional<int64_t> document_separator{};
  int64_t keep_checkpoints = 2;  ///< The newest ones. 0 keeps all.
  /// The keys of a whole sample. Unset means `seq_len`, and `train` takes no other.
  std::optional<int64_t> kv_seq_len{};
  bool offload = false;  ///< Whether what `recompute` keeps waits in host memory.
};

/// A job's JSON config. docs/config.md describes each key.
struct Config {
  /// Unset is `"auto"`: every rank that the other sizes leave.
  std::optional<int64_t> sequence_parallel_size = 1;
  int64_t model_parallel_size = 1;
  /// Unset takes the remaining ranks.
  std::optional<int64_t> data_parallel_size{};
  /// The factor of the sequence size that runs as a ring. Unset is `"auto"`.
  std::optional<int64_t> ring_size{};
  double timeout_seconds = 600;
  AttentionConfig attention{};
  std::optional<SparsityConfig> sparse_attention{};
  ModelConfig model{};
  /// Whether `model` is the job's, and not just the defaults. Only then does a mesh trust its
  /// heads.
  bool describes_model = false;
  TrainConfig train{};
  /// What the file says that has no effect. Show these to the user once.
  std::vector<std::string> notices{};

  /// Each override is `a.b=value`, where the value is JSON or plain text. Throws ConfigError.
  static Config load(const std::filesystem::path& file,
                     const std::vector<std::string>& overrides = {});
  static Config parse(std::string_view json, const std::vector<std::string>& overrides = {});
};

}  // namespace seqweave
