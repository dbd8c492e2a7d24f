#include "launcher/model/decoder.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>

#include <utility>

#include "attention/ops/definition.h"
#include "launcher/commands/workload.h"
#include "launcher/model/rotary.h"
#include "launcher/runtime/watchdog.h"
#include "seqweave/distributed_attention.h"
#include "seqweave/training.h"
#include "src/plan/head_plan.h"
#include "src/training/recompute.h"
#include "support/check.h"
#include "support/differentiable.h"
#include "support/hash.h"

namespace seqweave::launcher {
namespace {

at::Tensor project(const at::Tensor& x, const at::Tensor& weight) {
  return at::linear(x, weight.to(x.scalar_type()));
}

/// Has the shape and the gradients of `stream + project(x, weight)`, but not its values.
at::Tensor as_if_projected_and_added(const at::Tensor& stream, const at::Tensor& x,
                                     const at::Tensor& weight) {
  const at::Tensor cast = weight.to(x.scalar_type());
  const auto forward = [&] {
    return Recorded{.outputs = {stream.new_empty({}).expand_as(stream)}, .saved = {x, cast}};
  };
  const auto backward = [](const Tensors& grads, const Tensors& saved) {
    const at::Tensor grad = grads[0].to(saved[0].scalar_type());
    return Tensors{grads[0], grad.matmul(saved[1]),
                   grad.flatten(0, 1).t().mm(saved[0].flatten(0, 1))};
  };
  return differentiable({stream, x, cast}, forward, backward).front();
}

at::Tensor same(const at::Tensor& tensor) {
  return tensor;
}

LinearMap sum_over(const Communicator& group) {
  return [group](const at::Tensor& tensor) {
    at::Tensor total = tensor.clone(at::MemoryFormat::Contiguous);
    group.all_reduce_sum(total);
    return total;
  };
}

/// For the input of projections whose columns the model group shares out.
at::Tensor to_each_rank(const Communicator& group, const at::Tensor& x) {
  return group.size() == 1 ? x : differentiable(x, same, sum_over(group));
}

/// For the output of a projection whose rows it shares out.
at::Tensor summed(const Communicator& group, const at::Tensor& x) {
  return group.size() == 1 ? x : differentiable(x, sum_over(group), same);
}

}  // namespace

double count_weights(const ModelConfig& model) {
  const auto layers = static_cast<double>(model.num_hidden_layers);
  const auto projected_rows = static_cast<double>(
      2 * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim +
      3 * model.intermediate_size);
  const auto embedded_rows =
      static_cast<double>(model.vocab_size * (model.tie_word_embeddings ? 1 : 2));
  return (layers * (projected_rows + 2) + embedded_rows + 1) *
         static_cast<double>(model.hidden_size);
}

std::optional<int64_t> padding_row(const ModelConfig& model) {
  const int64_t id = model.pad_token_id.value_or(model.vocab_size);
  if (id < -model.vocab_size || id >= model.vocab_size) return std::nullopt;
  return id < 0 ? id + model.vocab_size : id;  // As in Python, -1 is the last.
}

struct Decoder::LayerWeights {
  DistributedAttention attention;
  bool is_on_backends = false;
  HeadRange kv_rows{};  ///< The rows of `k` and `v` that this rank uses.
  at::Tensor attention_norm{}, q{}, k{}, v{}, o{};
  at::Tensor mlp_norm{}, gate{}, up{}, down{};
};

struct Decoder::Inputs {
  Rotary rotary;
  Sharding sharding;
  uint64_t dropout_seed;
  std::shared_ptr<detail::HostStore> offload;
};

Decoder::Decoder(const Config& config, Mesh mesh)
    : model_(config.model),
      mesh_(std::move(mesh)),
      ops_(fastest_token_ops(mesh_.device(), scalar_type(config.train.dtype), model_.rms_norm_eps)),
      recompute_(config.train.recompute),
      offload_(config.train.offload),
      causal_(is_decoder_causal(config)) {
  require<ConfigError>(model_.head_dim % 2 == 0,
                       "model.head_dim must be even for rotary positions, got {}", model_.head_dim);
  embedding_ = add_whole(kEmbeddingName, {model_.vocab_size, model_.hidden_size});
  for (int64_t layer = 0; layer < model_.num_hidden_layers; ++layer) {
    layers_.push_back(make_layer(config, layer));
  }
  final_norm_ = add_whole("model.norm.weight", {model_.hidden_size});
  unembedding_ = model_.tie_word_embeddings
                     ? embedding_
                     : add_whole(kUnembeddingName, {model_.vocab_size, model_.hidden_size});
}

Decoder::~Decoder() = default;

Decoder::LayerWeights Decoder::make_layer(const Config& config, int64_t index) {
  const LocalAttention local = make_attention(config, index);
  LayerWeights weights{
      .attention = DistributedAttention(
          mesh_,
          {.num_heads = model_.num_attention_heads, .num_kv_heads = model_.num_key_value_heads},
          local),
      .is_on_backends = local.definition().backends.has_value()};
  const int64_t hidden = model_.hidden_size;
  const int64_t dim = model_.head_dim;
  const Communicator& group = mesh_.model();
  const HeadShare heads = weights.attention->local_heads();
  const HeadRange q_rows{.first = heads.query.first * dim, .count = heads.query.count * dim};
  const HeadRange kv_rows{.first = heads.kv.first * dim, .count = heads.kv.count * dim};
  const bool shares_kv_heads = model_.num_key_value_heads % group.size() != 0;
  weights.kv_rows = {.first = shares_kv_heads ? kv_rows.first : 0, .count = kv_rows.count};

  const auto name = [&](const char* part) {
    return fmt::format("model.layers.{}.{}.weight", index, part);
  };
  const auto add_kv = [&](const char* part) {
    const std::vector shape{model_.num_key_value_heads * dim, hidden};
    return shares_kv_heads ? add_whole(name(part), shape, Split::kUsedInPart)
                           : add_shard(name(part), shape, 0, kv_rows);
  };
  const int64_t width = model_.num_attention_heads * dim;
  weights.attention_norm = add_whole(name("input_layernorm"), {hidden});
  weights.q = add_shard(name("self_attn.q_proj"), {width, hidden}, 0, q_rows);
  weights.k = add_kv("self_attn.k_proj");
  weights.v = add_kv("self_attn.v_proj");
  weights.o = add_shard(name("self_attn.o_proj"), {hidden, width}, 1, q_rows);

  const int64_t inner = model_.intermediate_size;
  const HeadRange inner_rows = deal(inner, group.size(), group.rank());
  weights.mlp_norm = add_whole(name("post_attention_layernorm"), {hidden});
  weights.gate = add_shard(name("mlp.gate_proj"), {inner, hidden}, 0, inner_rows);
  weights.up = add_shard(name("mlp.up_proj"), {inner, hidden}, 0, inner_rows);
  weights.down = add_shard(name("mlp.down_proj"), {hidden, inner}, 1, inner_rows);
  return weights;
}

at::Tensor Decoder::add_whole(std::string name, std::vector<int64_t> shape, Split split) {
  const HeadRange all{.first = 0, .count = shape.front()};
  at::Tensor value = add_shard(std::move(name), std::move(shape), 0, all);
  parameters_.back().split = split;
  return value;
}

at::Tensor Decoder::add_shard(std::string name, std::vector<int64_t> shape, int64_t dim,
                              HeadRange part) {
  std::vector<int64_t> own_shape = shape;
  own_shape[dim] = part.count;
  parameters_.push_back({.name = std::move(name),
                         .whole_shape = std::move(shape),
                         .split = Split::kShard,
                         .dim = dim,
                         .first = part.first,
                         .value = at::empty(own_shape, mesh_.device()).requires_grad_()});
  return parameters_.back().value;
}

Tensors Decoder::make_qkv(const LayerWeights& weights, const at::Tensor& hidden,
                          const Inputs& inputs, int64_t first_token) const {
  const at::Tensor x =
      to_each_rank(mesh_.model(), ops_->normalise(hidden, {}, weights.attention_norm).output);
  const auto heads = [&](const at::Tensor& weight) {
    return project(x, weight).unflatten(2, {weight.size(0) / model_.head_dim, model_.head_dim});
  };
  const auto kv_heads = [&](const at::Tensor& weight) {
    return heads(weight.narrow(0, weights.kv_rows.first, weights.kv_rows.count));
  };
  const auto rotated = [&](const at::Tensor& given) {
    return ops_->rotate(given, inputs.rotary.cos.narrow(0, first_token, x.size(1)),
                        inputs.rotary.sin.narrow(0, first_token, x.size(1)));
  };
  const at::Tensor q = rotated(heads(weights.q));
  return {q, rotated(kv_heads(weights.k)), kv_heads(weights.v)};
}

at::Tensor Decoder::finish_layer(const LayerWeights& weights, const at::Tensor& hidden,
                                 const at::Tensor& attended, bool needs_values) const {
  const Communicator& group = mesh_.model();
  const auto [stream, normalised] = ops_->normalise(
      hidden, summed(group, project(attended.flatten(2), weights.o)), weights.mlp_norm);
  const at::Tensor x = to_each_rank(group, normalised);
  const at::Tensor inner = ops_->gated(project(x, weights.gate), project(x, weights.up));
  if (!needs_values) return as_if_projected_and_added(stream, inner, weights.down);
  return stream.add(summed(group, project(inner, weights.down)));
}

at::Tensor Decoder::run_layer(LayerWeights& weights, const at::Tensor& hidden,
                              const Inputs& inputs) const {
  const detail::LayerParts parts{
      .before = [this, &weights, inputs](
                    const at::Tensor& x,
                    int64_t first_token) { return make_qkv(weights, x, inputs, first_token); },
      .across_tokens =
          [this, &weights, inputs](const Tensors& qkv) {
            const at::Tensor seed = seed_tensor(inputs.dropout_seed, mesh_.device());
            return weights.attention->forward(
                qkv[0], qkv[1], qkv[2], {.causal = causal_, .dropout_seed = seed}, inputs.sharding);
          },
      .after = [this, &weights](
                   const at::Tensor& x, const at::Tensor& attended,
                   bool needs_values) { return finish_layer(weights, x, attended, needs_values); }};
  if (!recompute_) return parts(hidden);
  return detail::recomputed(hidden, parts,
                            {.keeps_attention = weights.is_on_backends, .offload = inputs.offload});
}

at::Tensor Decoder::last_hidden(const ShardedBatch& batch, uint64_t dropout_seed) {
  Inputs inputs{.rotary = Rotary(model_, batch.positions),
                .sharding = batch.sharding,
                .dropout_seed = dropout_seed,
                .offload = offload_ ? std::make_shared<detail::HostStore>() : nullptr};
  // The residual stream stays in float32.
  at::Tensor hidden = at::embedding(embedding_, batch.tokens, padding_row(model_).value_or(-1));
  for (LayerWeights& weights : layers_) {
    inputs.dropout_seed = Hash(inputs.dropout_seed).value();
    hidden = run_layer(weights, hidden, inputs);
    // The deadline is for one layer, however deep the model is.
    watchdog::progress();
    if (hidden.requires_grad()) {
      hidden.register_hook([](const at::TensorBase& /*grad*/) { watchdog::progress(); });
    }
  }
  return ops_->normalise(hidden, {}, final_norm_).output;
}

at::Tensor Decoder::logits(const ShardedBatch& batch, uint64_t dropout_seed) {
  return project(last_hidden(batch, dropout_seed), unembedding_);
}

at::Tensor Decoder::loss(const ShardedBatch& batch, uint64_t dropout_seed,
                         const at::Tensor& valid_tokens) {
  return linear_loss(mesh_, last_hidden(batch, dropout_seed), unembedding_, batch.labels,
                     valid_tokens);
}

}  // namespace seqweave::launcher
