#include "launcher/commands/memory_check.h"

#include <unistd.h>

#include <string>
#include <string_view>

#include "launcher/commands/step_memory.h"
#include "launcher/commands/workload.h"
#include "launcher/runtime/gpu.h"
#include "support/check.h"

namespace seqweave::launcher {
namespace {

void require_memory(const Mesh& mesh, double needed, std::string_view what,
                    std::string_view advice) {
  const bool on_gpu = mesh.device().is_cuda();
  const double present = device_memory_bytes(mesh);
  require<ConfigError>(needed <= present,
                       "{} need at least {:.1f} GB on each rank, but the {} has {:.1f} GB; {}",
                       what, needed / 1e9, on_gpu ? "GPU" : "machine", present / 1e9, advice);
}

std::string batch_text(const Config& config, const Mesh& mesh) {
  const auto [queries, keys] = lengths_of(config);
  return fmt::format("{} samples at a time with a train.seq_len of {}{}",
                     micro_batch_size(config, mesh), queries,
                     keys == queries ? "" : fmt::format(" and a train.kv_seq_len of {}", keys));
}

double bytes_of(const Config& config, int64_t values) {
  return static_cast<double>(values * c10::elementSize(scalar_type(config.train.dtype)));
}

double host_memory_bytes() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES) * getpagesize());
}

}  // namespace

double device_memory_bytes(const Mesh& mesh) {
  if (!mesh.device().is_cuda()) return host_memory_bytes();
  return static_cast<double>(gpu::describe(mesh.device().index()).memory_bytes);
}

void check_training_fits(const Config& config, const Mesh& mesh) {
  const StepMemory memory = step_memory(config, split_of(config, mesh), mesh.device().type());
  require_memory(mesh, memory.least_for_weights, "the model's weights, gradients and moments",
                 "make it smaller, or raise model_parallel_size");
  if (config.train.steps == 0) return;
  require_memory(mesh, memory.least, "the model and " + batch_text(config, mesh),
                 "lower it or train.batch_size, set train.recompute and train.offload, or raise "
                 "sequence_parallel_size");
  require<ConfigError>(
      memory.offloaded <= host_memory_bytes(),
      "train.offload needs at least {:.1f} GB of host memory for each rank, but the machine has "
      "{:.1f} GB; lower train.seq_len or train.batch_size, or use more machines",
      memory.offloaded / 1e9, host_memory_bytes() / 1e9);
}

void check_attention_fits(const Config& config, const Mesh& mesh, int sequence_parts) {
  const ModelConfig& model = config.model;
  const auto [queries, keys] = lengths_of(config);
  const int64_t samples = micro_batch_size(config, mesh);
  // q, k, v and the output, each with its gradient.
  const double row = bytes_of(config, 2 * (model.head_dim + operands_of(config).v.width));
  const auto rows = static_cast<double>(
      samples * (queries * model.num_attention_heads + keys * model.num_key_value_heads));
  require_memory(mesh, rows * row / mesh.model().size() / sequence_parts, batch_text(config, mesh),
                 "lower it or train.batch_size");
}

}  // namespace seqweave::launcher
