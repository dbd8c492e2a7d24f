// Each way to split a config's sequence group, with what one layer would move and hold, and
// what a training step would hold.
#include <algorithm>
#include <optional>

#include "attention/spec/option_table.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/splits.h"
#include "launcher/commands/step_memory.h"
#include "launcher/commands/workload.h"
#include "src/mesh/mesh_shape.h"
#include "src/plan/costs.h"
#include "src/plan/ring_choice.h"
#include "support/check.h"

namespace seqweave::launcher {
namespace {

struct Workload {
  const Config& config;
  detail::MeshShape shape;
  int64_t batch;  ///< That a sequence group holds at a time.
  bool causal;
  WindowSides window;
  detail::PerSide<int64_t> lengths;
  AttentionSpec operands;

  /// Then the shards follow each other in rank order.
  [[nodiscard]] bool has_two_lengths() const { return lengths.queries != lengths.keys; }
  [[nodiscard]] MeshSplit split(int ring) const { return {shape, ring, batch}; }
};

/// The ring that the layer takes under `"auto"`.
int auto_ring_of(const Workload& work) {
  detail::RingUse use = detail::ring_use(work.config);
  if (work.has_two_lengths()) use = detail::over_contiguous_shards(use, work.causal, work.window);
  return detail::auto_ring_size(heads_of_model_rank(work.config), work.shape.sequence,
                                work.shape.model, use);
}

/// The largest figures over the ranks.
Json describe_split(const Workload& work, int ring) {
  const detail::ScheduleRequest request =
      schedule_request(work.config, work.split(ring), work.causal);
  Json split{{"ulysses_size", work.shape.sequence / ring}, {"ring_size", ring}};
  const auto raise = [&](const char* key, int64_t value) {
    split[key] = std::max(value, split.value(key, int64_t{0}));
  };
  for (const HeadShare& heads : request.heads.of_ulysses_ranks()) {
    raise("heads_per_rank", heads.query.count);
    raise("kv_heads_per_rank", heads.kv.count);
  }
  for (const Runs& shard : request.shards) raise("tokens_per_rank", count_tokens(shard));
  for (const detail::Schedule& schedule : sample_schedules(request)) {
    const detail::Costs costs = detail::costs_of(schedule, work.operands);
    raise("head_chunks", static_cast<int64_t>(schedule.chunks()));
    raise("ulysses_bytes", costs.ulysses_sent);
    raise("ring_bytes", costs.ring_sent);
    raise("saved_bytes", costs.saved);
    raise("peak_memory_bytes", costs.peak);
  }
  return split;
}

void print_splits(const Json& splits, const Report& report) {
  constexpr const char* kRow = "{:>7} x {:<5}{:>6}{:>9}{:>10}{:>7}{:>13}{:>11}{:>11}{:>11}  {}";
  report.say(fmt::format(kRow, "Ulysses", "ring", "heads", "KV heads", "tokens", "chunks",
                         "Ulysses MB", "ring MB", "saved MB", "peak MB", ""));
  for (const Json& split : splits) {
    const auto count = [&](const char* key) { return split[key].get<int64_t>(); };
    const auto megabytes = [&](const char* key) {
      return fmt::format("{:.1f}", split[key].get<double>() / 1e6);
    };
    std::vector<std::string> marks;
    if (split["auto"].get<bool>()) marks.emplace_back("auto");
    if (split["chosen"].get<bool>()) marks.emplace_back("this config");
    report.say(fmt::format(kRow, count("ulysses_size"), count("ring_size"), count("heads_per_rank"),
                           count("kv_heads_per_rank"), count("tokens_per_rank"),
                           count("head_chunks"), megabytes("ulysses_bytes"),
                           megabytes("ring_bytes"), megabytes("saved_bytes"),
                           megabytes("peak_memory_bytes"), fmt::join(marks, ", ")));
  }
  report.say(
      "Calculated for the busiest rank and one layer, forward plus backward: bytes sent on each "
      "link, memory saved for backward, and peak memory with q, k, v, the output and their "
      "gradients.");
}

/// Prints each split's training step, and adds its figures to the split.
void price_steps(const Workload& work, std::optional<double> memory, Json& splits,
                 const Report& report) {
  constexpr const char* kRow = "{:>7} x {:<5}{:>12}{:>12}{:>13}{:>13}{:>12}{}";
  const auto last_column = [&](const auto& text) {
    return memory ? fmt::format("{:>17}", text) : "";
  };
  const auto megabytes = [](double bytes) { return fmt::format("{:.1f}", bytes / 1e6); };
  report.say("");
  report.say(fmt::format(kRow, "Ulysses", "ring", "weights", "gradients", "activations",
                         "temporaries", "step MB", last_column("longest seq_len")));
  for (Json& figures : splits) {
    const MeshSplit split = work.split(figures["ring_size"].get<int>());
    const StepMemory step = step_memory(work.config, split, c10::kCUDA);
    const HeldBytes& peak = step.peak;
    if (work.config.train.offload)
      figures["host_memory_bytes"] = static_cast<int64_t>(std::min(step.offloaded, 0x1p62));
    // The config's limits allow more bytes than an integer counts.
    figures["step_memory_bytes"] = static_cast<int64_t>(std::min(peak.total(), 0x1p62));
    const int64_t longest = memory ? longest_length(work.config, split, *memory) : 0;
    if (memory) figures["longest_seq_len"] = longest;
    report.say(fmt::format(kRow, split.shape.sequence / split.ring, split.ring,
                           megabytes(peak.weights), megabytes(peak.gradients),
                           megabytes(peak.activations), megabytes(peak.temporaries),
                           megabytes(peak.total()), last_column(longest)));
  }
  report.say(fmt::format(
      "Calculated for the busiest GPU: the MB of tensors at the peak of a step of train, for {} "
      "layers {} train.recompute. The weights include their moments. Leave room for the "
      "allocator's slack, CUDA and NCCL.",
      work.config.model.num_hidden_layers, work.config.train.recompute ? "with" : "without"));
}

void print_longest(const Json& record, const Workload& work, double memory, const Report& report) {
  if (const auto longest = record["longest_seq_len"].get<int64_t>(); longest > 0) {
    return report.say(fmt::format("On this config's split, {:g} GB holds a train.seq_len of {}.",
                                  memory / 1e9, longest));
  }
  const StepMemory step =
      step_memory(work.config, work.split(record["ring_size"].get<int>()), c10::kCUDA);
  report.say(fmt::format(
      "No train.seq_len fits {:g} GB. The weights, gradients and moments alone take {:g} GB; "
      "model_parallel_size divides those of the layers.",
      memory / 1e9, step.least_for_weights / 1e9));
}

Workload workload_of(const Config& config, int ranks, const Report& report) {
  const detail::MeshShape shape = detail::mesh_shape(config, ranks);
  const TrainConfig& train = config.train;
  require<ConfigError>(train.seq_len <= kernels::kMaxSequenceLength,
                       "train.seq_len {} is more than the limit of {}", train.seq_len,
                       kernels::kMaxSequenceLength);
  const int64_t parts = shape.data * train.gradient_accumulation_steps;
  if (train.batch_size % parts != 0) {
    report.warn(fmt::format("train needs a train.batch_size that is a multiple of {} here", parts));
  }
  const bool unidirectional = config.sparse_attention && config.sparse_attention->unidirectional;
  return {.config = config,
          .shape = shape,
          .batch = (train.batch_size + parts - 1) / parts,
          .causal = config.attention.causal.value_or(unidirectional),
          .window = attention::sides_of_window(config.attention),
          .lengths = lengths_of(config),
          .operands = operands_of(config)};
}

}  // namespace

int plan(const Config& config, int ranks, std::optional<double> memory, const Report& report) {
  check_mesh(config, ranks);
  require<ConfigError>(!memory || has_decoder_shapes(config),
                       "--memory is about a step of train, which takes no train.kv_seq_len or "
                       "model.v_head_dim other than the queries'");
  const Workload work = workload_of(config, ranks, report);
  const auto [data, sequence, model] = work.shape;
  const int auto_ring = auto_ring_of(work);
  const int chosen = config.ring_size ? detail::ring_of(config, sequence, model).size : auto_ring;
  const bool can_ring = detail::ring_use(config) != detail::RingUse::kNever;

  Json splits = Json::array();
  for (const int ring : possible_rings(config, sequence, can_ring)) {
    Json& split = splits.emplace_back(describe_split(work, ring));
    split["auto"] = ring == auto_ring;
    split["chosen"] = ring == chosen;
  }
  report.say(
      fmt::format("{} ranks: data {} x sequence {} x model {}; {} x {} tokens{} for each sequence "
                  "group, {}, {} bytes a value",
                  ranks, data, sequence, model, work.batch, work.lengths.queries,
                  work.has_two_lengths() ? fmt::format(" on {} keys", work.lengths.keys) : "",
                  work.causal ? "causal" : "not causal", c10::elementSize(work.operands.q.type)));
  print_splits(splits, report);
  if (detail::has_only_functions(config)) {
    report.warn("the layer's memory leaves out what a dense attention or a plug-in needs itself");
  } else if (config.sparse_attention || config.train.document_separator) {
    report.warn(
        "the ring's bytes are an upper bound: it skips steps that a layout or documents empty");
  }
  if (has_decoder_shapes(config)) price_steps(work, memory, splits, report);

  Json record{{"ranks", ranks},
              {"data_parallel_size", data},
              {"sequence_parallel_size", sequence},
              {"model_parallel_size", model}};
  for (const Json& split : splits) {
    if (split["chosen"].get<bool>()) record.update(split);
  }
  record.erase("auto");
  record.erase("chosen");
  record["splits"] = splits;
  if (memory) print_longest(record, work, *memory, report);
  report.record(record);
  return 0;
}

}  // namespace seqweave::launcher
