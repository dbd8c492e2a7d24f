#include "tests/mpi/harness.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "attention/backends/choice.h"
#include "attention/spec/resolve.h"
#include "launcher/runtime/gpu.h"
#include "seqweave/distributed_attention.h"
#include "src/mesh/mesh_state.h"
#include "tests/mpi/poison.h"

namespace seqweave::test {
namespace {

c10::Device chosen_device = c10::kCPU;
std::map<std::pair<int, int>, Mesh> meshes;

/// This data-parallel group's samples of a tensor whose first dimension is the batch, or 1.
at::Tensor own_samples(const Mesh& on, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.size(0) == 1) return tensor;
  const int64_t samples = tensor.size(0) / on.data().size();
  return tensor.narrow(0, on.data().rank() * samples, samples);
}

TokenRun own_tokens(const Communicator& group, std::vector<int64_t> tokens, int64_t length) {
  for (int64_t rank = std::ssize(tokens); rank < group.size(); ++rank) {
    tokens.push_back((length + rank) / group.size());
  }
  return {.first = std::accumulate(tokens.begin(), tokens.begin() + group.rank(), int64_t{0}),
          .length = tokens[group.rank()]};
}

}  // namespace

c10::Device device() {
  return chosen_device;
}

bool is_hopper() {
  return device().is_cuda() && launcher::gpu::describe(device().index()).major == 9;
}

void set_device(c10::Device device) {
  chosen_device = device;
}

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

const Mesh& mesh(int sequence, int model) {
  const std::pair key(sequence, model);
  if (!meshes.contains(key)) {
    const Config config{
        .sequence_parallel_size = sequence, .model_parallel_size = model, .timeout_seconds = 120};
    meshes.emplace(key, Mesh::from_mpi(MPI_COMM_WORLD, config, device()));
  }
  return meshes.at(key);
}

void close_meshes() {
  meshes.clear();
}

Mesh with_ring(const Mesh& on, int ring_size) {
  return detail::with_ring(on, detail::fixed_ring(ring_size, on.sequence().size()));
}

std::vector<int64_t> random_shards(Random& random, int ranks, int length) {
  std::vector<int64_t> cuts{length};
  while (std::ssize(cuts) < ranks) cuts.push_back(random.one_in(5) ? 0 : random.between(0, length));
  std::ranges::sort(cuts);
  for (int rank = ranks - 1; rank > 0; --rank) cuts[rank] -= cuts[rank - 1];
  return cuts;
}

Split random_split(Random& random, int ranks, const Shape& shape) {
  Split split{.tokens = random_shards(random, ranks, static_cast<int>(shape.length)),
              .sequence_first = random.one_in(3)};
  if (shape.keys != shape.length || random.one_in(3)) {
    split.key_tokens = random_shards(random, ranks, static_cast<int>(shape.keys));
  }
  return split;
}

Shape shape_for(const Mesh& on, int64_t length, int64_t heads, int64_t kv_heads, int64_t dim) {
  return {on.data().size(), length, heads, kv_heads, dim};
}

std::vector<std::pair<int, int>> mesh_sizes() {
  std::vector<std::pair<int, int>> sizes;
  for (int sequence = std::min(world_size(), 2); sequence <= world_size(); ++sequence) {
    for (const int model : {1, 2}) {
      if (world_size() % (sequence * model) == 0) sizes.emplace_back(sequence, model);
    }
  }
  if (world_size() == 2 || world_size() == 3) sizes.emplace_back(1, world_size());
  return sizes;
}

bool declares(Kernel kernel, const Case& problem) {
  const attention::Features& features = attention::built_in(kernel).features;
  const AttentionSpec spec = attention::resolve(
      attention::describe_whole({problem.q, problem.k, problem.v}), problem.options);
  return !features.first_missing(spec) &&
         (!problem.grad_lse.defined() || features.has("lse_gradient"));
}

Case fitted_to(Kernel kernel, Case problem) {
  if (kernel == Kernel::kTiled) return problem;
  AttentionOptions& options = problem.options;
  const Shape& shape = problem.shape;
  const int64_t hopper_dim = kernel == Kernel::kHopper ? std::max(shape.dim, shape.value_dim) : 0;
  if (hopper_dim > 128) options.bias.reset();
  if (hopper_dim > 256) {
    options.softcap = options.dropout = std::nullopt;
    options.alibi_slopes.reset();
  }
  if (!options.bias.defined()) return problem;
  options.softcap.reset();
  options.sinks.reset();
  if (kernel == Kernel::kHopper) options.alibi_slopes.reset();
  if (options.bias.numel() < shape.batch * shape.heads * shape.length * shape.keys) {
    options.deterministic = false;
  }
  return problem;
}

at::Tensor leaf(const at::Tensor& tensor) {
  return tensor.to(device()).detach().requires_grad_();
}

AttentionOptions on_device(AttentionOptions options) {
  for (at::Tensor* tensor : {&options.key_mask, &options.document_ids, &options.dropout_seed,
                             &options.alibi_slopes, &options.seen_by}) {
    if (tensor->defined()) *tensor = tensor->to(device());
  }
  if (options.selection) options.selection->indices = options.selection->indices.to(device());
  if (options.bias.defined()) options.bias = leaf(options.bias);
  if (options.sinks.defined()) options.sinks = leaf(options.sinks);
  return options;
}

Tensors run_local(const LocalAttention& attention, const Case& problem) {
  AttentionOptions options = on_device(problem.options);
  Tensors inputs{leaf(problem.q), leaf(problem.k), leaf(problem.v)};
  if (options.bias.defined()) inputs.push_back(options.bias);
  if (options.sinks.defined()) inputs.push_back(options.sinks);
  // PyTorch's own kernels would change with the mode that this takes.
  const bool poisons = options.kernel == Kernel::kTiled || options.kernel == Kernel::kPortable ||
                       options.kernel == Kernel::kHopper;
  const auto poison = poison_new_memory(options, poisons);
  const auto [out, lse] =
      problem.grad_lse.defined()
          ? attention.forward_with_lse(inputs[0], inputs[1], inputs[2], options)
          : AttentionResult{attention(inputs[0], inputs[1], inputs[2], options), {}};
  differentiate(out, problem.grad_out, lse, problem.grad_lse);
  Tensors results{out.detach()};
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  if (lse.defined())
    results.insert(results.end() - (options.sinks.defined() ? 1 : 0), lse.detach());
  return results;
}

void KernelFixture::SetUp() {
  OneRank::SetUp();
  if (IsSkipped()) return;
  if (GetParam() != Kernel::kTiled && !device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  if (GetParam() == Kernel::kHopper && !is_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
}

Shape KernelFixture::fitted(Shape shape) {
  shape.value_dim = std::min(shape.value_dim, max_dim());
  return shape;
}

Case KernelFixture::fitted(Case problem) {
  return fitted_to(GetParam(), std::move(problem));
}

Tensors KernelFixture::run(Case problem) {
  problem.options.kernel = GetParam();
  return run_local(flash_attention(), problem);
}

Tensors KernelFixture::check(const Case& problem) {
  SCOPED_TRACE(problem.describe());
  Tensors results = run(problem);
  Expected(problem).check(results);
  return results;
}

void check_distributed(const Mesh& on, const LocalAttention& attention, Case problem,
                       const Split& split, const std::optional<AttentionOptions>& call) {
  SCOPED_TRACE(fmt::format(
      "{}, sequence {} x model {}, ring {}, shards {} and {} or for ring {}, chunks {}: {}",
      attention.name(), on.sequence().size(), on.model().size(), on.ring_size(), split.tokens,
      split.key_tokens, split.balanced_for.value_or(0), split.head_chunks.value_or(0),
      problem.describe()));
  const Shape& shape = problem.shape;
  DistributedAttention layer(on,
                             {.num_heads = shape.heads,
                              .num_kv_heads = shape.kv_heads,
                              .sequence_first = split.sequence_first,
                              .head_chunks = split.head_chunks},
                             attention);
  const int64_t query_heads = shape.heads / on.model().size();
  const HeadShare heads = layer->local_heads();
  EXPECT_EQ(heads.query, (HeadRange{on.model().rank() * query_heads, query_heads}));
  AttentionOptions options = call.value_or(problem.options);
  for (at::Tensor* tensor :
       {&options.key_mask, &options.document_ids, &options.bias, &options.seen_by}) {
    *tensor = own_samples(on, *tensor);
  }
  if (at::Tensor& slopes = options.alibi_slopes; slopes.defined() && slopes.dim() == 2) {
    slopes = own_samples(on, slopes);
  }
  const bool is_one_sequence = shape.keys == shape.length;
  std::optional<Sharding> sharding;
  if (split.balanced_for && is_one_sequence) {
    sharding =
        shard_batch(with_ring(on, *split.balanced_for),
                    {.tokens = own_samples(on, problem.q).select(3, 0).select(2, 0).to(at::kLong),
                     .key_mask = std::exchange(options.key_mask, {}),
                     .document_ids = std::exchange(options.document_ids, {})})
            .sharding;
  }
  const TokenRun tokens = own_tokens(on.sequence(), split.tokens, shape.length);
  const TokenRun keys = is_one_sequence && split.key_tokens.empty()
                            ? tokens
                            : own_tokens(on.sequence(), split.key_tokens, shape.keys);
  const auto shard = [&](const at::Tensor& whole, HeadRange range, TokenRun run) {
    const at::Tensor own = own_samples(on, whole).narrow(2, range.first, range.count);
    return sharding ? sharding->shard(own) : own.narrow(1, run.first, run.length);
  };
  if (options.selection) {
    at::Tensor& indices = options.selection->indices;
    options.selection->sharded = split.shards_selection;
    indices = split.shards_selection
                  ? shard(indices.transpose(1, 2), {0, indices.size(1)}, tokens).transpose(1, 2)
                  : own_samples(on, indices);
  }
  const size_t lse_index = options.bias.defined() ? 5 : 4;
  const auto part = [&](size_t n, const at::Tensor& whole) {
    if (n == lse_index) return shard(whole.mT(), heads.query, tokens).mT();
    if (n == 4) return own_samples(on, whole);
    const at::Tensor own = n < 2 ? shard(whole, heads.query, tokens) : shard(whole, heads.kv, keys);
    return (split.sequence_first ? own.transpose(0, 1) : own).contiguous();
  };

  const Tensors qkv{leaf(part(1, problem.q)), leaf(part(2, problem.k)), leaf(part(3, problem.v))};
  options = on_device(options);
  const bool has_lse = problem.grad_lse.defined();
  const auto attend = [&](const auto&... arguments) {
    return has_lse ? layer->forward_with_lse(qkv[0], qkv[1], qkv[2], arguments...)
                   : AttentionResult{layer->forward(qkv[0], qkv[1], qkv[2], arguments...), {}};
  };
  const auto [out, lse] = sharding ? attend(options, *sharding) : attend(options);
  EXPECT_TRUE(out.is_contiguous() && (!has_lse || lse.is_contiguous()));
  differentiate(out, part(0, problem.grad_out), lse,
                has_lse ? part(lse_index, problem.grad_lse) : at::Tensor());

  // A KV head on several model ranks gets, on each, the gradient from that rank's query heads.
  const bool is_own_share = shape.kv_heads % on.model().size() != 0;
  if (is_own_share) {
    const auto keep_own_heads = [&](at::Tensor& grad, int64_t dim) {
      grad = grad.clone();
      grad.slice(dim, 0, heads.query.first).zero_();
      grad.slice(dim, heads.query.first + query_heads).zero_();
    };
    keep_own_heads(problem.grad_out, 2);
    if (has_lse) keep_own_heads(problem.grad_lse, 1);
  }
  const Expected expected(problem);
  Tensors results{out.detach(), qkv[0].grad(), qkv[1].grad(), qkv[2].grad()};
  if (options.bias.defined()) {
    // Each rank has the gradient from its own heads and samples.
    const at::Tensor& grad_bias = results.emplace_back(widened(options.bias.grad()).contiguous());
    (problem.options.bias.size(0) == 1 ? on.replicas() : on.sequence()).all_reduce_sum(grad_bias);
    if (!is_own_share) on.model().all_reduce_sum(grad_bias);
  }
  if (has_lse) results.push_back(lse.detach());
  expected.check(results, part);
  if (!options.sinks.defined()) return;
  const at::Tensor grad_sinks = options.sinks.grad();
  on.replicas().all_reduce_sum(grad_sinks);
  expected.check_sinks(grad_sinks, heads.query.first, query_heads);
}

}  // namespace seqweave::test
