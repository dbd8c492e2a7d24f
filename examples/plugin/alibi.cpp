// A program that owns MPI, makes its own sequence groups, and plugs in its own attention.
//
//   mpirun -n 4 ./alibi alibi.json
#include <mpi.h>
#include <seqweave/seqweave.h>
#include <torch/cuda.h>

#include <iostream>

namespace {

// ALiBi: each head prefers near keys, with a slope of its own.
at::Tensor alibi(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                 seqweave::AttentionOptions options, const seqweave::Placement& placement) {
  if (options.bias.defined()) throw seqweave::Error("alibi attention takes no other bias");
  const double max_bias = options.number("max_bias");
  options.extras.erase("max_bias");

  // Slopes for all of the model's heads. The placement tells flash attention which are here.
  const auto floats = q.options().dtype(at::kFloat);
  const at::Tensor slopes = at::arange(1, placement.num_heads + 1, floats)
                                .mul(-max_bias / static_cast<double>(placement.num_heads))
                                .exp2();
  const at::Tensor positions = at::arange(placement.sequence_length, floats);
  options.bias = -slopes.view({1, -1, 1, 1}) * (positions - positions.unsqueeze(1)).abs();
  return seqweave::flash_attention()(q, k, v, options, placement);
}

/// A GPU of its own if the node has one for each rank, else the CPU.
at::Device choose_device() {
  MPI_Comm node = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(node, &rank);
  MPI_Comm_size(node, &ranks);
  MPI_Comm_free(&node);
  if (static_cast<int>(torch::cuda::device_count()) < ranks) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(rank)};
}

/// The largest difference of the output and of dK from those of one rank.
double difference_from_one_rank(const seqweave::Config& config, const seqweave::Mesh& mesh) {
  const seqweave::ModelConfig& model = config.model;
  const seqweave::LocalAttention local = seqweave::make_attention(config);
  seqweave::DistributedAttention attention(
      mesh, {.num_heads = model.num_attention_heads, .num_kv_heads = model.num_key_value_heads},
      local);

  constexpr int64_t kTokens = 101;
  at::manual_seed(0);
  const auto random = [&](int64_t heads) {
    return at::randn({2, kTokens, heads, model.head_dim}).to(mesh.device());
  };
  const at::Tensor q = random(model.num_attention_heads);
  const at::Tensor k = random(model.num_key_value_heads).requires_grad_();
  const at::Tensor v = random(model.num_key_value_heads);
  const at::Tensor expected = local(q, k, v);
  expected.square().sum().backward();

  const seqweave::Sharding sharding =
      seqweave::shard_batch(mesh, {.tokens = at::zeros({2, kTokens}, at::kLong)}).sharding;
  const at::Tensor own_k = sharding.shard(k).detach().requires_grad_();
  const at::Tensor out =
      attention->forward(sharding.shard(q), own_k, sharding.shard(v), {}, sharding);
  out.square().sum().backward();

  const auto difference = [&](const at::Tensor& shard, const at::Tensor& whole) {
    return (seqweave::gather_sequence(mesh, shard.detach(), sharding) - whole).abs().max();
  };
  const at::Tensor of_out = difference(out, expected);
  return of_out.maximum(difference(own_k.grad(), k.grad())).item<double>();
}

bool run(const char* config_file, int rank) {
  seqweave::register_attention("alibi", alibi);
  const auto config = seqweave::Config::load(config_file);
  const at::Device device = choose_device();
  const at::DeviceGuard current_device(device);

  MPI_Comm sequence = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / static_cast<int>(config.sequence_parallel_size.value_or(1)),
                 rank, &sequence);
  const auto mesh = seqweave::Mesh::from_sequence_communicator(sequence, config, device);
  MPI_Comm_free(&sequence);

  const double difference = difference_from_one_rank(config, mesh);
  if (rank == 0) {
    std::cout << "alibi on groups of " << mesh.sequence().size() << " differs from one rank by "
              << difference << '\n';
  }
  return difference < 1e-4;
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  bool matches = false;
  try {
    matches = run(argc > 1 ? argv[1] : "alibi.json", rank);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return matches ? 0 : 1;
}
