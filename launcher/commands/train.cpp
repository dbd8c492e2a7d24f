#include <algorithm>
#include <cmath>
#include <csignal>
#include <exception>
#include <optional>

#include "comm/agreement.h"
#include "launcher/commands/commands.h"
#include "launcher/commands/memory_check.h"
#include "launcher/commands/workload.h"
#include "launcher/model/decoder.h"
#include "launcher/model/weights.h"
#include "launcher/runtime/output.h"
#include "launcher/runtime/stop_signal.h"
#include "launcher/runtime/watchdog.h"
#include "launcher/training/batches.h"
#include "launcher/training/checkpoints.h"
#include "launcher/training/optimizer.h"
#include "launcher/training/progress.h"
#include "launcher/training/training_data.h"
#include "seqweave/training.h"
#include "support/check.h"
#include "support/hash.h"

namespace seqweave::launcher {
namespace {

void check_settings(const Config& config, const Mesh& mesh, bool resume, const Report& report) {
  const TrainConfig& train = config.train;
  require<ConfigError>(train.seq_len >= 2, "train.seq_len must be at least 2 to predict a token");
  require<ConfigError>(
      has_decoder_shapes(config),
      "train's decoder is a Llama, whose keys and values are shaped like its queries; "
      "train.kv_seq_len and model.v_head_dim are for check, bench and plan");
  require<ConfigError>(train.document_separator.value_or(0) < config.model.vocab_size,
                       "train.document_separator is {}, but model.vocab_size is {}",
                       train.document_separator.value_or(0), config.model.vocab_size);
  require<ConfigError>(!resume || !train.output.empty(),
                       "--resume needs train.output, the folder of the run");
  check_training_fits(config, mesh);
  if (config.model.pad_token_id && !padding_row(config.model)) {
    report.warn(
        "model.pad_token_id is outside the vocabulary, so Transformers will refuse this run's "
        "checkpoints");
  }
  const bool causal = is_decoder_causal(config);
  if (!causal) {
    report.warn("attention.causal is false, so the model sees the tokens it is to predict");
  }
  for (const LocalAttention& attention : distinct_attentions(config)) {
    report.say("attention: " + explain(attention, config, mesh, {.causal = causal}));
  }
}

/// A training run on one rank. Every call is collective.
class Run {
 public:
  Run(const Config& config, const Mesh& mesh, const Communicator& everyone, bool resume,
      const Report& report)
      : config_(config),
        mesh_(mesh),
        everyone_(everyone),
        report_(report),
        corpus_(open_corpus(config, resume ? newest_state(config.train.output) : std::nullopt,
                            everyone, report)),
        decoder_(config, mesh),
        optimizer_(decoder_.parameters(), config.train, mesh),
        tensors_{.weights = decoder_.parameters(), .moments = optimizer_.moments()} {
    report.say(fmt::format("model: {:.2f}M weights, computed in {}",
                           count_weights(config.model) / 1e6,
                           c10::getDtypeNames(scalar_type(config.train.dtype)).first));
    if (!config.train.output.empty()) checkpoints_.emplace(config, mesh, everyone, resume);
    watchdog::begin("loading the weights");
    if (!resume || !restore()) initialise();
    state_.data_tokens = corpus_.size();
    state_.data_crc32 = corpus_.start_crc32();
  }

  void finish() {
    const TrainConfig& train = config_.train;
    if (state_.step > 0 && state_.step >= train.steps) {
      report_.say(fmt::format("nothing to do: train.steps is {}", train.steps));
    }
    Progress progress(report_, train);
    int signal = 0;
    while (state_.step < train.steps && (signal = signal_on_any_rank()) == 0) {
      step(progress);
      if (train.save_every > 0 && state_.step % train.save_every == 0) save();
    }
    save();
    if (signal == 0) return;
    report_.say(fmt::format(
        "stopped by {} after step {}; {}", stop_signal_name(signal), state_.step,
        checkpoints_ ? "--resume continues" : "nothing was saved, because train.output is unset"));
  }

 private:
  void initialise() {
    const std::filesystem::path& folder = config_.train.init_from;
    if (folder.empty()) {
      draw_weights(tensors_.weights, config_);
    } else {
      load_pretrained(folder, tensors_.weights);
      report_.say(fmt::format("weights from {}", folder.lexically_normal().string()));
      warn_of_other_attention(config_, report_);
    }
  }

  /// Whether there was a checkpoint.
  bool restore() {
    const std::optional<TrainingState> saved = checkpoints_.value().restore(tensors_, report_);
    if (!saved) return false;
    state_ = *saved;
    saved_step_ = state_.step;
    optimizer_.resume(state_.updates, state_.loss_scale);
    if (state_.data_tokens != corpus_.size()) {
      report_.warn(fmt::format("train.data has {} tokens, but had {}, so the samples will differ",
                               corpus_.size(), state_.data_tokens));
    } else if (state_.data_crc32 != corpus_.start_crc32()) {
      report_.warn("train.data holds other tokens than it did, so the samples will differ");
    }
    return true;
  }

  enum class Older : uint8_t { kPruned, kKept };

  void save(Older older = Older::kPruned) {
    if (!checkpoints_ || saved_step_ == state_.step) return;
    state_.updates = optimizer_.updates();
    state_.loss_scale = optimizer_.loss_scale();
    checkpoints_->save(tensors_, state_, report_);
    saved_step_ = state_.step;
    if (older == Older::kPruned) checkpoints_->prune(report_);
  }

  [[nodiscard]] int signal_on_any_rank() const {
    watchdog::begin(fmt::format("the start of step {}", state_.step + 1));
    return std::ranges::max(everyone_.all_gather_host(has_lost_output() ? SIGPIPE : stop_signal()));
  }

  /// Bad data does no harm to the steps before it, so they are saved.
  std::vector<ShardedBatch> next_batches() {
    std::vector<ShardedBatch> batches;
    std::exception_ptr failure;
    try {
      batches = micro_batches(corpus_, config_, mesh_, state_.samples);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    if (std::ranges::max(everyone_.all_gather_host(failure ? 1 : 0)) == 0) return batches;
    if (state_.step > 0) save();
    watchdog::begin(fmt::format("the start of step {}", state_.step + 1));
    comm::agree(everyone_, "reading the data", [&](comm::Proposal& /*proposal*/) {
      if (failure) std::rethrow_exception(failure);
    });
    return batches;
  }

  void step(Progress& progress) {
    progress.begin_step();
    const std::vector<ShardedBatch> batches = next_batches();
    const int64_t step = state_.step + 1;
    const at::Tensor loss = forward_and_backward(batches, step);
    watchdog::begin(fmt::format("the update of step {}", step));
    const double grad_norm = update(loss);
    state_.step = step;
    state_.samples += config_.train.batch_size;
    if (!std::isfinite(grad_norm)) {
      report_.warn(
          fmt::format("step {} overflowed float16 and was skipped; the loss scale is now {}", step,
                      optimizer_.loss_scale().value()));
    }
    progress.finish_step(step, loss.item<double>(), grad_norm);
  }

  /// Returns the gradient's norm.
  double update(const at::Tensor& loss) {
    try {
      return optimizer_.step(loss);
    } catch (const Divergence&) {
      // These weights may be the cause, so they must not push out a sound checkpoint.
      if (state_.step > 0) save(Older::kKept);
      watchdog::begin(fmt::format("the update of step {}", state_.step + 1));
      throw;
    }
  }

  /// Leaves the gradients in the parameters, and returns the loss.
  at::Tensor forward_and_backward(const std::vector<ShardedBatch>& batches, int64_t step) {
    const auto accumulate = [](at::Tensor& sum, const at::Tensor& term) {
      sum = sum.defined() ? sum.add(term) : term;
    };
    at::Tensor valid_tokens;
    for (const ShardedBatch& batch : batches) {
      accumulate(valid_tokens, count_valid_tokens(mesh_, batch.labels));
    }
    uint64_t seed = Hash(config_.train.seed, step).value();
    at::Tensor total;
    for (const ShardedBatch& batch : batches) {
      seed = Hash(seed, batches.size()).value();
      watchdog::begin(fmt::format("the forward pass of step {}", step));
      const at::Tensor loss = decoder_.loss(batch, seed, valid_tokens);
      watchdog::begin(fmt::format("the backward pass of step {}", step));
      loss.mul(optimizer_.loss_scale().value_or(1)).backward();
      accumulate(total, loss.detach());
    }
    return total;
  }

  const Config& config_;
  const Mesh& mesh_;
  const Communicator& everyone_;
  const Report& report_;
  Corpus corpus_;
  Decoder decoder_;
  Optimizer optimizer_;
  RunTensors tensors_;
  std::optional<Checkpoints> checkpoints_;
  TrainingState state_;
  std::optional<int64_t> saved_step_;
};

}  // namespace

int train(const Config& config, const Mesh& mesh, const Communicator& everyone, bool resume,
          const Report& report) {
  watchdog::begin("setting up the run");
  check_settings(config, mesh, resume, report);
  Run(config, mesh, everyone, resume, report).finish();
  return 0;
}

}  // namespace seqweave::launcher
