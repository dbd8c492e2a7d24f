#include "launcher/commands/workload.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>

#include "launcher/runtime/gpu.h"
#include "launcher/runtime/watchdog.h"
#include "src/batch/sharding_state.h"
#include "src/mesh/mesh_shape.h"
#include "src/mesh/mesh_state.h"
#include "src/plan/head_plan.h"
#include "src/plan/ring_choice.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::launcher {
namespace {

Sharding sharding_of(const Config& config, const Mesh& mesh, Side side) {
  const detail::PerSide<int64_t> lengths = lengths_of(config);
  return Sharding::from_length(lengths.queries == lengths.keys ? mesh : detail::with_ring(mesh, {}),
                               lengths[side]);
}

}  // namespace

Precision precision_on(c10::Device device, Precision precision) {
  if (precision != Precision::kAuto) return precision;
  const bool is_fast = device.is_cuda() && gpu::describe(device.index()).major >= 8;
  return is_fast ? Precision::kBfloat16 : Precision::kFloat32;
}

at::ScalarType scalar_type(Precision precision) {
  if (precision == Precision::kFloat32) return at::kFloat;
  return precision == Precision::kBfloat16 ? at::kBFloat16 : at::kHalf;
}

int64_t heads_of_model_rank(const Config& config) {
  const HeadPlan heads(config.model.num_attention_heads, config.model.num_key_value_heads,
                       {static_cast<int>(config.model_parallel_size), 0, 1});
  return heads.of_model_rank().query.count;
}

void check_mesh(const Config& config, int ranks) {
  const detail::MeshShape shape = detail::mesh_shape(config, ranks);
  const int ring = detail::ring_of(config, shape.sequence, shape.model).size;
  if (ring > 1) distinct_attentions(config);  // A type that is not known is no fault of the ring.
  require<ConfigError>(ring == 1 || detail::ring_use(config) != detail::RingUse::kNever,
                       "ring_size is {}, but only flash and block_sparse attention on Seqweave's "
                       "own kernels run in a ring",
                       ring);
  const int64_t heads = heads_of_model_rank(config);
  require<ConfigError>(
      shape.sequence / ring <= heads,
      "sequence_parallel_size {} over ring_size {} is more than the {} heads of a model rank",
      shape.sequence, ring, heads);
}

int64_t micro_batch_size(const Config& config, const Mesh& mesh) {
  const TrainConfig& train = config.train;
  const int64_t parts = mesh.data().size() * train.gradient_accumulation_steps;
  require<ConfigError>(train.batch_size % parts == 0,
                       "train.batch_size {} must be a multiple of {} data-parallel groups x {} "
                       "gradient_accumulation_steps; raise it, or raise sequence_parallel_size",
                       train.batch_size, mesh.data().size(), train.gradient_accumulation_steps);
  return train.batch_size / parts;
}

detail::PerSide<int64_t> lengths_of(const Config& config) {
  const TrainConfig& train = config.train;
  return {.queries = train.seq_len, .keys = train.kv_seq_len.value_or(train.seq_len)};
}

bool has_decoder_shapes(const Config& config) {
  return lengths_of(config).keys == config.train.seq_len &&
         operands_of(config).v.width == config.model.head_dim;
}

bool is_decoder_causal(const Config& config) {
  return config.attention.causal.value_or(true);
}

AttentionSpec operands_of(const Config& config) {
  const ModelConfig& model = config.model;
  const int64_t group_size = model.num_attention_heads / model.num_key_value_heads;
  const int64_t value_dim = model.v_head_dim.value_or(model.head_dim);
  const at::ScalarType type = scalar_type(config.train.dtype);
  return {.q = {Side::kQueries, 1, model.head_dim, type},
          .k = {Side::kKeys, group_size, model.head_dim, type},
          .v = {Side::kKeys, group_size, value_dim, type},
          .out = {Side::kQueries, 1, value_dim, type}};
}

Shards::Shards(const Config& config, const Mesh& mesh)
    : queries_(sharding_of(config, mesh, Side::kQueries)),
      keys_(sharding_of(config, mesh, Side::kKeys)) {}

const Sharding* Shards::for_layer() const {
  return queries_.sequence_length() == keys_.sequence_length() ? &queries_ : nullptr;
}

detail::PerSide<std::vector<int64_t>> Shards::tokens() const {
  detail::PerSide<std::vector<int64_t>> tokens;
  for (const Side side : {Side::kQueries, Side::kKeys}) {
    for (const Runs& shard : of(side).state().shards) tokens[side].push_back(count_tokens(shard));
  }
  return tokens;
}

std::vector<LocalAttention> distinct_attentions(const Config& config) {
  std::vector<LocalAttention> attentions;
  for (int64_t layer = 0; layer < std::max<int64_t>(std::ssize(config.attention.types), 1);
       ++layer) {
    const LocalAttention attention = make_attention(config, layer);
    if (std::ranges::count(attentions, attention.name(), &LocalAttention::name) == 0) {
      attentions.push_back(attention);
    }
  }
  return attentions;
}

std::string explain(const LocalAttention& attention, const Config& config, const Mesh& mesh,
                    const AttentionOptions& options) {
  const AttentionSpec operands = operands_of(config);
  const auto like = [&](const Operand& operand) {
    return at::empty({operand.width}, at::device(mesh.device()).dtype(operand.type))
        .expand({micro_batch_size(config, mesh), lengths_of(config)[operand.side],
                 config.model.num_attention_heads / operand.group_size, -1});
  };
  const Tensors qkv{like(operands.q), like(operands.k), like(operands.v)};
  try {
    return attention.explain(qkv[0], qkv[1], qkv[2], options);
  } catch (const Error& error) {
    throw ConfigError(error.what());  // All that it was given comes from the config.
  }
}

at::Generator seeded_generator(uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

at::Tensor seed_tensor(uint64_t seed, c10::Device device) {
  return at::full({1}, static_cast<int64_t>(seed), at::device(device).dtype(at::kLong));
}

double largest_over_mesh(const Mesh& mesh, double value) {
  for (const Communicator& group : {mesh.replicas(), mesh.model()}) {
    for (const double other : group.all_gather_host(value)) {
      if (std::isnan(other) || other > value) value = other;
    }
  }
  watchdog::progress();
  return value;
}

}  // namespace seqweave::launcher
