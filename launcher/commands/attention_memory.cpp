#include "launcher/commands/attention_memory.h"

#include <algorithm>

#include "attention/ops/definition.h"
#include "src/plan/costs.h"

namespace seqweave::launcher {
namespace {

constexpr int64_t kFloatBytes = 4;
/// For each score, ATen's dropout hashes in five int64 tensors.
constexpr int64_t kDrawBytes = 40;

bool runs_tiled(const detail::AttentionDefinition& definition, at::ScalarType type, bool on_gpu) {
  const AttentionOptions& options = definition.defaults;
  return definition.backends.value().are_built_in() &&
         (!on_gpu || type == at::kFloat || options.kernel == Kernel::kTiled);
}

/// It follows `HeadSet::backward` in attention/backends/aten/tiled.cpp.
detail::Workspace tiled_workspace(const detail::Schedule& schedule, const Operand& q, bool on_gpu,
                                  bool drops) {
  return [&schedule, q, on_gpu, drops](const Chunk& chunk, const detail::Pairing& pairing) {
    const int64_t queries = pairing.queries.length;
    const int64_t keys = pairing.keys.length;
    const int64_t row = q.width * static_cast<int64_t>(c10::elementSize(q.type));
    // Float32 copies of q, k, v and the output's gradient, dq, and dk and dv twice.
    const int64_t copies =
        kFloatBytes * q.width * ((schedule.has_ring() ? 4 : 3) * queries + 6 * keys);
    const int64_t scores = std::min<int64_t>(queries, on_gpu ? 1024 : 128) *
                           std::min<int64_t>(keys, on_gpu ? 2048 : 512);
    const int64_t tile = scores * (2 * kFloatBytes + (drops ? kDrawBytes : 0));
    // Unless there are sums to add to, dk and dv of the KV heads come after all this has gone.
    const int64_t not_yet =
        schedule.has_ring() || chunk.shares_kv() ? 0 : 2 * keys * chunk.heads.kv.count * row;
    return schedule.batch * (chunk.heads.query.count * (copies + tile) - not_yet);
  };
}

}  // namespace

AttentionMemory attention_memory(const LocalAttention& attention, const detail::Schedule& schedule,
                                 const AttentionSpec& operands, c10::DeviceType device) {
  const detail::AttentionDefinition& definition = attention.definition();
  const auto real = [](auto count) { return static_cast<double>(count); };
  const double dim = real(operands.q.width);
  const double row = dim * real(c10::elementSize(operands.q.type));
  const HeadShare& all = schedule.heads.of_model_rank();
  const double tokens = real(schedule.batch * schedule.shard_tokens(Side::kQueries));
  const double output = tokens * real(all.query.count) * row;
  const double inputs = output + 2 * tokens * real(all.kv.count) * row;
  const double portion = real(schedule.portion_tokens(Side::kQueries));
  const int64_t heads = schedule.heads.of_ulysses_ranks()[schedule.own_peer].query.count;
  const double rows = real(schedule.batch * heads) * portion;
  const bool drops = definition.defaults.dropout.value_or(0) > 0;

  if (!definition.backends) {
    // Autograd keeps float32 copies of q, k and v, and the weights before and after their mask.
    const double wide = rows * dim * kFloatBytes;
    const double scores = rows * portion;
    return {.saved = 3 * wide + scores * kFloatBytes * (drops ? 3 : 2),
            .output = output,
            .forward = inputs + 3 * wide + scores * real(drops ? kDrawBytes : kFloatBytes),
            .backward = wide + kFloatBytes * scores};
  }
  const bool on_gpu = device == c10::kCUDA;
  const detail::Costs costs =
      detail::costs_of(schedule, operands,
                       runs_tiled(definition, operands.q.type, on_gpu)
                           ? tiled_workspace(schedule, operands.q, on_gpu, drops)
                           : detail::Workspace());
  AttentionMemory memory{.saved = real(costs.saved),
                         .kept = rows * (row + kFloatBytes),
                         .backward = real(costs.peak - costs.saved) - inputs - 2 * output};
  if (schedule.exchanges_heads()) {
    memory.output = output;
    memory.forward = inputs + output;  // The shards, and the messages that bring the output.
  } else {
    memory.saved += inputs + output;
  }
  return memory;
}

}  // namespace seqweave::launcher
