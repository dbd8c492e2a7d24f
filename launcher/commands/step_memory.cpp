// It walks through model/decoder.cpp and src/training, and counts what they allocate and free.
// tests/program/test_step_memory.py compares the result with real steps.
#include "launcher/commands/step_memory.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "launcher/commands/attention_memory.h"
#include "launcher/commands/workload.h"
#include "src/config/limits.h"
#include "src/registry/registry.h"
#include "src/training/recompute.h"
#include "src/training/sizes.h"

namespace seqweave::launcher {
namespace {

constexpr double kFloat = 4;
constexpr double kLong = 8;

double real(int64_t count) {
  return static_cast<double>(count);
}

/// The bytes that are held, and the most that have been.
class Ledger {
 public:
  void add(double HeldBytes::* part, double bytes) {
    now_.*part += bytes;
    if (now_.total() > peak_.total()) peak_ = now_;
  }
  void save(double bytes) { add(&HeldBytes::activations, bytes); }
  void release(double bytes) { save(-bytes); }
  void hold(double bytes) { add(&HeldBytes::temporaries, bytes); }
  void drop(double bytes) { hold(-bytes); }
  void hold_briefly(double bytes) {
    hold(bytes);
    drop(bytes);
  }

  [[nodiscard]] const HeldBytes& now() const { return now_; }
  [[nodiscard]] const HeldBytes& peak() const { return peak_; }

 private:
  HeldBytes now_;
  HeldBytes peak_;
};

/// The widths and the weights of one model rank, in elements.
struct Sizes {
  Sizes(const ModelConfig& model, const HeadShare& heads, int model_ranks)
      : hidden(real(model.hidden_size)),
        query(real(heads.query.count * model.head_dim)),
        kv(real(heads.kv.count * model.head_dim)),
        inner(real(deal(model.intermediate_size, model_ranks, 0).count)),
        // KV heads that the ranks cannot divide evenly are held whole by each.
        held_kv(model.num_key_value_heads % model_ranks == 0
                    ? kv
                    : real(model.num_key_value_heads * model.head_dim)),
        embedding(real(model.vocab_size) * hidden),
        largest(std::max({embedding, hidden * query, hidden * held_kv, hidden * inner})),
        all(real(model.num_hidden_layers) * hidden * (2 * query + 2 * held_kv + 3 * inner + 2) +
            (model.tie_word_embeddings ? 1 : 2) * embedding + hidden) {}

  double hidden, query, kv, inner, held_kv;  // Widths.
  double embedding, largest, all;            // Weights.
};

/// The last micro-batch of a step, and the update.
class Step {
 public:
  Step(const Config& config, const MeshSplit& split, const detail::Schedule& schedule,
       c10::DeviceType device)
      : config_(config),
        split_(split),
        schedule_(schedule),
        size_(config.model, schedule.heads.of_model_rank(), split.shape.model),
        on_cpu_(device == c10::kCPU),
        offloads_(config.train.offload && !on_cpu_),
        element_(static_cast<double>(c10::elementSize(scalar_type(config.train.dtype)))),
        tokens_(real(split.batch * schedule.shard_tokens(Side::kQueries))),
        accumulates_(config.train.gradient_accumulation_steps > 1) {
    for (const LocalAttention& attention : detail::registered_attentions(config)) {
      attentions_.push_back(attention_memory(attention, schedule, operands_of(config), device));
    }
    // `plan` takes a type that another program registers for flash attention.
    if (attentions_.empty()) {
      attentions_.push_back(
          attention_memory(flash_attention(), schedule, operands_of(config), device));
    }
  }

  StepMemory run() {
    const int64_t layers = config_.model.num_hidden_layers;
    held_.add(&HeldBytes::weights, 3 * kFloat * size_.all);
    if (accumulates_) held_.add(&HeldBytes::gradients, kFloat * size_.all);
    held_.save(inputs() + stream(tokens_));
    for (int64_t layer = 0; layer < layers; ++layer) layer_forward(layer);
    // How much a kernel needs beside these is less certain.
    const double after_forward = held_.now().total() - held_.now().temporaries;
    loss();
    for (int64_t layer = layers; layer-- > 0;) layer_backward(layer);
    embedding_backward();
    update();
    double offloaded = 0;
    for (int64_t layer = 0; offloads_ && layer < layers; ++layer) offloaded += kept_by(layer);
    const double for_weights = 4 * kFloat * size_.all;
    return {.peak = held_.peak(),
            .least_for_weights = for_weights,
            .least = std::max(for_weights, after_forward),
            .offloaded = offloaded};
  }

 private:
  [[nodiscard]] double stream(double tokens) const { return kFloat * tokens * size_.hidden; }
  [[nodiscard]] double typed(double elements) const { return element_ * elements; }
  /// A cast makes a copy only in 16 bits.
  [[nodiscard]] double if_cast(double bytes) const { return element_ < kFloat ? bytes : 0; }
  [[nodiscard]] double cast(double elements) const { return if_cast(typed(elements)); }
  /// For an operation on two types, the CPU makes a float32 copy where a GPU converts as it reads.
  [[nodiscard]] double promoted(double elements) const {
    return on_cpu_ ? if_cast(kFloat * elements) : 0;
  }

  /// Whether the kernels of the token operations and the loss serve, as they do at the widths of
  /// real models.
  [[nodiscard]] bool is_fused() const { return !on_cpu_ && element_ < kFloat; }

  /// All of the step's batches, and the rotary tables of one.
  [[nodiscard]] double inputs() const {
    const double length = real(config_.train.seq_len);
    const double shard = real(schedule_.shard_tokens(Side::kQueries));
    // A shard in one piece is a view, which keeps the whole sequence alive.
    const double positions = schedule_.shard_positions(Side::kQueries).size() == 1 ? length : shard;
    const double ids = 2 * (split_.batch == 1 ? positions : tokens_);
    const double documents = config_.train.document_separator ? real(split_.batch) * length : 0;
    return kLong * real(config_.train.gradient_accumulation_steps) * (ids + positions + documents) +
           kFloat * shard * real(config_.model.head_dim);
  }

  /// On a GPU the norm is one kernel. On the CPU it is several, which also save the scaled input.
  void norm_forward(double tokens) {
    if (on_cpu_) held_.hold(stream(tokens));
    held_.save(typed(tokens * size_.hidden));
    if (!is_fused()) held_.hold_briefly(if_cast(stream(tokens)));
  }

  /// Frees the gradient of its output, and its input.
  void norm_backward(double tokens) {
    held_.release(typed(tokens * size_.hidden));
    held_.drop(typed(tokens * size_.hidden));
    held_.hold_briefly((on_cpu_ ? 3 : 2) * stream(tokens));
    if (on_cpu_) held_.drop(stream(tokens));
    held_.release(stream(tokens));
  }

  /// Adds a branch to the stream.
  void residual_forward(double tokens) {
    held_.save(stream(tokens));
    held_.hold_briefly(typed(tokens * size_.hidden) + promoted(tokens * size_.hidden));
  }

  void weight_gradient(double weights) {
    if (accumulates_) return held_.hold_briefly(kFloat * weights);
    held_.add(&HeldBytes::gradients, kFloat * weights);
  }

  /// Leaves the gradient of the input, and frees that of the output.
  void projection_backward(double weights, double input_gradient, double output_gradient) {
    held_.hold(input_gradient + typed(weights));
    held_.drop(output_gradient + typed(weights) - cast(weights));
    held_.release(cast(weights));
    weight_gradient(weights);
    held_.drop(cast(weights));
  }

  [[nodiscard]] double qkv(double tokens) const {
    return typed(tokens * (size_.query + 2 * size_.kv));
  }

  /// The caller counts q, k and v themselves.
  void qkv_forward(double tokens) {
    const double q = tokens * size_.query;
    norm_forward(tokens);
    held_.save(cast(size_.hidden * (size_.query + 2 * size_.kv)));
    // The rotation of q: its partners, two float32 terms and the result.
    held_.hold_briefly(typed(2 * q) +
                       (is_fused() ? 0 : 2 * kFloat * q + std::max(cast(q), promoted(q))));
  }

  /// Frees the gradients of q, k and v.
  void qkv_backward(double tokens) {
    const double x = tokens * size_.hidden;
    const double q = tokens * size_.query;
    held_.hold_briefly(is_fused() ? typed(q) : 2 * kFloat * q);  // The rotation's.
    projection_backward(size_.hidden * size_.query, typed(x), typed(q));
    for (int projection = 0; projection < 2; ++projection) {
      projection_backward(size_.hidden * size_.kv, typed(x), typed(tokens * size_.kv + x));
    }
    norm_backward(tokens);
  }

  /// `kept` is there already.
  void attention_forward(const AttentionMemory& attention, double kept) {
    held_.save(attention.saved + attention.output - kept);
    held_.hold_briefly(attention.forward);
  }

  /// Leaves the gradients of q, k and v, beside that of the output.
  void attention_backward(const AttentionMemory& attention, double kept) {
    held_.hold_briefly(attention.backward);
    held_.release(attention.saved - kept);
    held_.hold(qkv(tokens_));
  }

  /// All that follows attention in a layer, but for the last projection's result.
  void rest_forward(double tokens) {
    held_.save(cast(size_.hidden * size_.query));
    residual_forward(tokens);
    mlp_forward(tokens);
  }

  /// Leaves the gradient of attention's output.
  void rest_backward(double tokens) {
    const double x = tokens * size_.hidden;
    mlp_backward(tokens);
    held_.hold(cast(x));
    projection_backward(size_.hidden * size_.query, typed(tokens * size_.query), cast(x));
  }

  void mlp_forward(double tokens) {
    norm_forward(tokens);
    held_.save(cast(3 * size_.hidden * size_.inner) +
               typed((is_fused() ? 3 : 4) * tokens * size_.inner));
  }

  void mlp_backward(double tokens) {
    const double x = tokens * size_.hidden;
    const double wide = typed(tokens * size_.inner);
    const double weights = size_.hidden * size_.inner;
    held_.hold(cast(x));
    projection_backward(weights, wide, cast(x));
    held_.release(wide);
    held_.hold(2 * wide);  // The gradients of both factors.
    held_.drop(wide);
    held_.release(is_fused() ? wide : 2 * wide);
    projection_backward(weights, typed(x), wide);
    held_.release(wide);
    projection_backward(weights, typed(x), wide + typed(x));
    norm_backward(tokens);
  }

  /// Of a recomputed layer.
  [[nodiscard]] double tile_tokens() const {
    const int64_t step = std::max<int64_t>(detail::kRecomputedTokens / split_.batch, 1);
    return std::min(real(step * split_.batch), tokens_);
  }

  /// Leaves results of so many bytes a token, which `run(tokens)` makes for a tile.
  template <class Run>
  void in_tiles(double result_bytes, const Run& run) {
    const double tile = tile_tokens();
    run(tile);
    if (tile == tokens_) return;
    held_.hold(result_bytes * tokens_);
    held_.drop(result_bytes * tile);
    const bool accumulated = std::exchange(accumulates_, true);
    const double second = std::min(tile, tokens_ - tile);
    run(second);
    held_.drop(result_bytes * second);
    accumulates_ = accumulated;
  }

  [[nodiscard]] const AttentionMemory& attention_of(int64_t layer) const {
    return attentions_[layer % attentions_.size()];
  }

  [[nodiscard]] double kept_by(int64_t layer) const {
    return attention_of(layer).kept + stream(tokens_);
  }

  void layer_forward(int64_t layer) {
    // Backward runs the same again while it holds more, so the peak is not here.
    if (config_.train.recompute) {
      if (offloads_ && layer > 0) held_.release(kept_by(layer - 1));
      return held_.save(kept_by(layer));
    }
    qkv_forward(tokens_);
    attention_forward(attention_of(layer), 0);
    rest_forward(tokens_);
    residual_forward(tokens_);
  }

  void layer_backward(int64_t layer) {
    if (config_.train.recompute) return recomputed_backward(layer);
    rest_backward(tokens_);
    held_.release(attention_of(layer).output);
    attention_backward(attention_of(layer), 0);
    held_.drop(typed(tokens_ * size_.query));
    qkv_backward(tokens_);
  }

  void recomputed_backward(int64_t layer) {
    const AttentionMemory& attention = attention_of(layer);
    const bool is_tiled = tile_tokens() < tokens_;
    const double prefetched = offloads_ && layer > 0 ? kept_by(layer - 1) : 0;
    if (!is_tiled) {
      held_.save(prefetched);
      qkv_forward(tokens_);
    }
    attention_forward(attention, attention.kept);
    in_tiles(stream(1) + typed(size_.query), [&](double tokens) {
      rest_forward(tokens);
      rest_backward(tokens);
      held_.hold(stream(tokens));  // The gradient of its input.
    });
    attention_backward(attention, attention.kept);
    if (!is_tiled) qkv_backward(tokens_);
    held_.drop(typed(tokens_ * size_.query));
    held_.release(attention.output + (offloads_ ? attention.kept : 0));
    if (is_tiled) {
      held_.save(prefetched);
      in_tiles(0, [&](double tokens) {
        qkv_forward(tokens);
        held_.hold(qkv(tokens));
        qkv_backward(tokens);
        held_.save(stream(tokens));  // The input has not gone.
      });
      held_.drop(qkv(tokens_));
      held_.release(stream(tokens_));
    }
    held_.release(offloads_ ? 0 : attention.kept);
    held_.drop(stream(tokens_));
  }

  /// Forward and backward, with the last norm. Leaves the gradient of the stream.
  void loss() {
    const double x = tokens_ * size_.hidden;
    const double weights = size_.embedding;
    const double vocabulary = real(config_.model.vocab_size);
    const double tile = std::min(tokens_, real(detail::kLossTileTokens));
    const double rows =
        real(std::max<int64_t>(detail::kWidenedLogits / config_.model.vocab_size, 1));
    const double widened = is_fused() ? 0 : kFloat * std::min(tile, rows) * vocabulary;
    const double gradients = typed(x) + kFloat * weights;
    norm_forward(tokens_);
    held_.hold_briefly(gradients + cast(weights) + typed(tile * vocabulary) +
                       std::max({widened + if_cast(widened), typed(tile * size_.hidden),
                                 typed(weights) + promoted(weights)}));
    // Except in float16, forward has made the gradients, and backward makes scaled copies.
    if (config_.train.dtype != Precision::kFloat16) {
      held_.hold_briefly(2 * gradients - typed(x) +
                         std::max(2 * promoted(x) - kFloat * weights, 0.0));
    }
    held_.hold(typed(x));
    // Autograd holds the gradient of a tied weight until that of the look-ups joins it.
    if (accumulates_ && config_.model.tie_word_embeddings) {
      held_.hold(kFloat * weights);
    } else {
      weight_gradient(weights);
    }
    norm_backward(tokens_);
    held_.hold(stream(tokens_));
  }

  void embedding_backward() {
    held_.hold_briefly(kFloat * size_.embedding);
    held_.drop(held_.now().temporaries);
  }

  void update() {
    held_.add(&HeldBytes::gradients, kFloat * size_.all - held_.now().gradients);
    if (split_.shape.data * split_.shape.sequence == 1) return;
    const double bucket = std::min(size_.all, real(detail::kBucketElements));
    held_.hold_briefly(kFloat * std::max(size_.largest, bucket));
  }

  const Config& config_;
  const MeshSplit& split_;
  const detail::Schedule& schedule_;
  Sizes size_;
  bool on_cpu_;
  bool offloads_;                            // To other memory than the device's.
  double element_;                           // The bytes of `train.dtype`.
  double tokens_;                            // Of this rank, over the samples.
  bool accumulates_;                         // Whether the weights have gradients already.
  std::vector<AttentionMemory> attentions_;  // Cycled over the layers.
  Ledger held_;
};

}  // namespace

StepMemory step_memory(const Config& config, const MeshSplit& split, c10::DeviceType device) {
  const bool causal = is_decoder_causal(config);
  StepMemory most;
  for (const auto& schedule : sample_schedules(schedule_request(config, split, causal))) {
    const StepMemory own = Step(config, split, schedule, device).run();
    if (own.peak.total() > most.peak.total()) most = own;
  }
  return most;
}

int64_t longest_length(Config config, const MeshSplit& split, double bytes) {
  config.train.kv_seq_len.reset();
  const auto fits = [&](int64_t length) {
    config.train.seq_len = length;
    return step_memory(config, split, c10::kCUDA).peak.total() <= bytes;
  };
  int64_t fitting = 2;  // It takes two tokens to predict one.
  if (!fits(fitting)) return 0;
  int64_t too_long = 1 + std::min<int64_t>(kernels::kMaxSequenceLength,
                                           config::kMaxTokensPerStep / config.train.batch_size);
  while (too_long - fitting > 1) {
    const int64_t length = (fitting + too_long) / 2;
    (fits(length) ? fitting : too_long) = length;
  }
  return fitting;
}

}  // namespace seqweave::launcher
