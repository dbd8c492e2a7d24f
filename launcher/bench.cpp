#include <ATen/ops/randn.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>

#include "attention/definition.h"
#include "comm/agreement.h"
#include "launcher/commands.h"
#include "launcher/gpu.h"
#include "launcher/workload.h"
#include "src/head_exchange.h"
#include "src/layer.h"

namespace seqweave::launcher {
namespace {

/// The median over several runs of the slowest rank's wall time.
double milliseconds(const Mesh& mesh, const std::function<void()>& run) {
  constexpr int kWarmUps = 2;
  constexpr int kRuns = 7;
  std::vector<double> times;
  for (int n = 0; n < kWarmUps + kRuns; ++n) {
    const auto start = std::chrono::steady_clock::now();
    run();
    if (mesh.device().is_cuda()) gpu::synchronize();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    // This also lines the ranks up for the next run.
    const double slowest = largest_over_mesh(mesh, time.count());
    if (n >= kWarmUps) times.push_back(slowest);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// On the CPU it is the process's, for all its life.
int64_t peak_memory_bytes(const Mesh& mesh) {
  if (mesh.device().is_cuda()) return gpu::peak_memory_bytes();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

Tensors leaves(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.detach().requires_grad_();
  return tensors;
}

Json bench_attention(const LocalAttention& attention, const Config& config, const Mesh& mesh) {
  const ModelConfig& model = config.model;
  const std::string kernel = explain(attention, config, mesh);
  const Communicator& group = mesh.sequence();
  const int64_t batch = micro_batch_size(config, mesh);
  const detail::Layer layer(mesh, model.num_attention_heads, model.num_key_value_heads,
                            /*sequence_first=*/false, attention);
  std::vector<int64_t> tokens(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    tokens[rank] = deal(config.train.seq_len, group.size(), rank).count;
  }
  const auto shard = [&](HeadRange heads) {
    return at::randn({batch, tokens[group.rank()], heads.count, model.head_dim},
                     at::device(mesh.device()).dtype(scalar_type(config.train.dtype)));
  };
  const HeadShare heads = layer.plan().of_model_rank();
  const Tensors qkv{shard(heads.query), shard(heads.kv), shard(heads.kv)};
  const at::Tensor grad = shard(heads.query);

  if (mesh.device().is_cuda()) gpu::reset_peak_memory();
  const double layer_time = milliseconds(
      mesh, [&] { layer.forward(leaves(qkv), {}, nullptr, /*training=*/true).backward(grad); });
  const double peak = largest_over_mesh(mesh, static_cast<double>(peak_memory_bytes(mesh)));

  const HeadExchange all_to_all(group, layer.plan(), tokens, /*token_major=*/false);
  const detail::Route none;
  const detail::Route& route = group.size() > 1 ? all_to_all : none;
  Tensors own_qkv;
  Tensors own_grad;
  const double exchange_time = milliseconds(mesh, [&] {
    own_qkv = route.to_heads(qkv);
    own_grad = route.to_heads({grad});
    static_cast<void>(route.to_tokens(own_grad));
    static_cast<void>(route.to_tokens(own_qkv));
  });
  const Placement placement = layer.placement(batch, config.train.seq_len);
  const double kernel_time = milliseconds(mesh, [&] {
    const Tensors in = leaves(own_qkv);
    attention(in[0], in[1], in[2], {}, placement).backward(own_grad.front());
  });
  const double agreement_time = milliseconds(mesh, [&] {
    // A call agrees before it starts, and after its work in forward and in backward.
    for (int n = 0; n < 3; ++n) comm::agree(group, "bench", [](comm::Proposal& /*proposal*/) {});
  });

  const auto all_tokens = static_cast<double>(mesh.data().size() * batch * config.train.seq_len);
  return {{"attention", kernel},
          {"layer_ms", layer_time},
          {"kernel_ms", kernel_time},
          {"exchange_ms", exchange_time},
          {"agreement_ms", agreement_time},
          {"tokens_per_second", all_tokens / layer_time * 1e3},
          {"peak_memory_bytes", static_cast<int64_t>(peak)}};
}

}  // namespace

int bench(const Config& config, const Mesh& mesh, const Report& report) {
  Json results = Json::array();
  for (const LocalAttention& attention : distinct_attentions(config)) {
    const Json& result = results.emplace_back(bench_attention(attention, config, mesh));
    report.say(fmt::format("attention: {}, forward plus backward",
                           result["attention"].get<std::string>()));
    for (const std::string part : {"layer", "kernel", "exchange", "agreement"}) {
      report.say(fmt::format("  {:<12}{:10.3f} ms", part, result[part + "_ms"].get<double>()));
    }
    report.say(
        fmt::format("  peak memory {:10.1f} MB", result["peak_memory_bytes"].get<double>() / 1e6));
  }
  Json record = results.front();
  results.erase(results.begin());
  if (!results.empty()) record["other_types"] = results;
  report.record(record);
  return 0;
}

}  // namespace seqweave::launcher
