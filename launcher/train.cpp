#include <chrono>
#include <cmath>

#include "launcher/commands.h"
#include "launcher/corpus.h"
#include "launcher/decoder.h"
#include "launcher/optimizer.h"
#include "launcher/workload.h"
#include "seqweave/training.h"
#include "support/check.h"
#include "support/hash.h"

namespace seqweave::launcher {
namespace {

using Clock = std::chrono::steady_clock;

/// This sequence group's batches for a step. Consecutive samples go to the data-parallel groups
/// first, so a micro-batch holds the same samples on every mesh.
std::vector<ShardedBatch> micro_batches(const Corpus& corpus, const Config& config,
                                        const Mesh& mesh, int64_t step) {
  const TrainConfig& train = config.train;
  const int64_t size = micro_batch_size(config, mesh);
  std::vector<ShardedBatch> batches;
  for (int64_t first = mesh.data().rank() * size; first < train.batch_size;
       first += mesh.data().size() * size) {
    batches.push_back(shard_batch(
        mesh, {.tokens = corpus.samples(train.seed, (step - 1) * train.batch_size + first, size,
                                        train.seq_len)}));
  }
  return batches;
}

/// Leaves the gradients in the parameters, and returns the loss.
at::Tensor forward_and_backward(Decoder& decoder, const Mesh& mesh,
                                const std::vector<ShardedBatch>& batches, uint64_t seed,
                                double loss_scale) {
  const auto accumulate = [](at::Tensor& sum, const at::Tensor& term) {
    sum = sum.defined() ? sum.add(term) : term;
  };
  at::Tensor valid_tokens;
  for (const ShardedBatch& batch : batches) {
    accumulate(valid_tokens, count_valid_tokens(mesh, batch.labels));
  }
  at::Tensor total;
  for (const ShardedBatch& batch : batches) {
    seed = Hash(seed, batches.size()).value();
    const at::Tensor loss =
        token_weighted_loss(mesh, decoder.logits(batch, seed), batch.labels, valid_tokens);
    loss.mul(loss_scale).backward();
    accumulate(total, loss.detach());
  }
  return total;
}

class Progress {
 public:
  Progress(const Report& report, const TrainConfig& train) : report_(report), train_(train) {}

  void finish_step(int64_t step, double loss, double grad_norm) {
    const Clock::time_point now = Clock::now();
    const double seconds =
        std::chrono::duration<double>(now - std::exchange(step_start_, now)).count();
    const double rate = static_cast<double>(train_.batch_size * train_.seq_len) / seconds;
    report_.record(
        {{"step", step}, {"loss", loss}, {"grad_norm", grad_norm}, {"tokens_per_second", rate}});
    const bool is_due =
        step == 1 || step == train_.steps || now - last_line_ > std::chrono::seconds(1);
    if (report_.wants_json() || !is_due) return;
    last_line_ = now;
    report_.say(fmt::format("step {:>{}}/{}  loss {:.4f}  grad norm {:6.3f}  {:.0f} tokens/s", step,
                            fmt::formatted_size("{}", train_.steps), train_.steps, loss, grad_norm,
                            rate));
  }

 private:
  const Report& report_;
  const TrainConfig& train_;
  Clock::time_point step_start_ = Clock::now();
  Clock::time_point last_line_;
};

}  // namespace

int train(const Config& config, const Mesh& mesh, const Report& report) {
  const TrainConfig& train = config.train;
  require<ConfigError>(config.model.vocab_size >= Corpus::kVocabulary,
                       "model.vocab_size must be at least {} to train on bytes, got {}",
                       Corpus::kVocabulary, config.model.vocab_size);
  require<ConfigError>(train.seq_len >= 2, "train.seq_len must be at least 2 to predict a token");
  if (config.attention.causal == false) {
    report.warn("attention.causal is false, so the model sees the tokens it is to predict");
  }
  for (const LocalAttention& attention : distinct_attentions(config)) {
    report.say("attention: " + explain(attention, config, mesh));
  }
  const std::filesystem::path data = train.data.empty() ? SEQWEAVE_DEFAULT_DATA : train.data;
  const Corpus corpus(data);
  report.say(fmt::format("data: {} bytes from {}, {} x {} tokens a step", corpus.size(),
                         data.lexically_normal().string(), train.batch_size, train.seq_len));
  Decoder decoder(config, mesh);
  report.say(fmt::format("model: {:.2f}M weights, computed in {}",
                         static_cast<double>(decoder.num_weights()) / 1e6,
                         c10::getDtypeNames(scalar_type(train.dtype)).first));

  Optimizer optimizer(decoder.parameters(), train, mesh);
  Progress progress(report, train);
  for (int64_t step = 1; step <= train.steps; ++step) {
    const at::Tensor loss =
        forward_and_backward(decoder, mesh, micro_batches(corpus, config, mesh, step),
                             Hash(train.seed, step).value(), optimizer.loss_scale());
    const double grad_norm = optimizer.step();
    if (!std::isfinite(grad_norm)) {
      report.warn(
          fmt::format("step {} overflowed float16 and was skipped; the loss scale is now {}", step,
                      optimizer.loss_scale()));
    }
    progress.finish_step(step, loss.item<double>(), grad_norm);
  }
  return 0;
}

}  // namespace seqweave::launcher
