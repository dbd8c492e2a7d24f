// The sharding, loss and gradient helpers.
#include "seqweave/training.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include "attention/backends/choice.h"
#include "src/layer/layer.h"
#include "src/training/linear_cross_entropy.h"
#include "src/training/recompute.h"
#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

constexpr int64_t kNone = kIgnoredLabel;

at::Tensor row(const std::vector<int64_t>& values) {
  return at::tensor(values).unsqueeze(0);
}

/// Embedding, a signal of the position, attention and a projection to logits.
struct TinyModel {
  static constexpr int64_t kVocabulary = 11;
  static constexpr int64_t kHeads = 8;

  TinyModel() {
    const at::Generator generator = at::detail::createCPUGenerator(5);
    weights = {leaf(at::randn({kVocabulary, kHeads * 4}, generator)),
               leaf(at::randn({kHeads * 4, kVocabulary}, generator))};
  }

  template <class Attend>
  [[nodiscard]] at::Tensor logits(const at::Tensor& tokens, const at::Tensor& positions,
                                  const Attend& attend) const {
    const at::Tensor x = at::embedding(weights[0], tokens).add(positions.sin().unsqueeze(1));
    return attend(x.unflatten(2, {kHeads, 4})).flatten(2).matmul(weights[1]);
  }

  [[nodiscard]] at::Tensor loss(const Mesh& on, const Batch& batch) const {
    const ShardedBatch own = shard_batch(on, batch);
    const detail::Layer layer(on, kHeads, kHeads, false, flash_attention());
    const auto attend = [&](const at::Tensor& x) {
      return layer.forward({x, x, x}, {.causal = true}, &own.sharding, true);
    };
    return token_weighted_loss(on, logits(own.tokens, own.positions, attend), own.labels);
  }

  Tensors weights;
};

TEST(Sharding, ShiftsLabelsBeforeTheSplitAndStopsThemAtDocumentsAndPadding) {
  const Mesh& on = mesh(world_size());
  const ShardedBatch own = shard_batch(on, {.tokens = row({10, 11, 12, 13, 14, 15, 16}),
                                            .key_mask = row({0, 1, 1, 1, 1, 1, 0}).to(at::kBool),
                                            .document_ids = row({0, 0, 0, 1, 1, 1, 1})});
  const auto whole = [&](const at::Tensor& shard) {
    return gather_sequence(on, shard, own.sharding, -1).cpu();
  };
  EXPECT_TRUE(whole(own.tokens).equal(row({10, 11, 12, 13, 14, 15, 16})));
  EXPECT_TRUE(whole(own.labels).equal(row({kNone, 12, kNone, 14, 15, kNone, kNone})));
  EXPECT_TRUE(whole(own.positions).equal(at::arange(7)));
  EXPECT_NEAR(own.tokens.size(1), 7.0 / world_size(), 0.99);
  expect_error([&] { shard_batch(on, {.tokens = row({1, 2}), .labels = row({1})}); },
               {"labels", "[1, 1]"});
  expect_error([&] { whole(own.tokens.new_zeros({1, 9})); }, {"sharding gives this rank", "9"});
}

TEST(Sharding, GatherSumsEveryRanksGradient) {
  const Mesh& on = mesh(world_size());
  const int64_t rank = world_rank();
  const at::Tensor shard = leaf(at::full({2, 3, rank}, rank, at::kFloat));
  const at::Tensor whole = gather_sequence(on, shard, 2);
  EXPECT_EQ(whole.size(2), world_size() * (world_size() - 1) / 2);
  EXPECT_TRUE(whole.narrow(2, rank * (rank - 1) / 2, rank).equal(shard));
  whole.square().sum().mul(rank + 1).backward();
  EXPECT_TRUE(shard.grad().equal(shard.mul(world_size() * (world_size() + 1))));
}

TEST(Training, LossAndWeightGradientsAreThoseOfOneRank) {
  const at::Tensor tokens =
      at::randint(TinyModel::kVocabulary, {world_size(), 37}, at::detail::createCPUGenerator(6));
  const at::Tensor documents = at::arange(37).floor_divide(30).expand_as(tokens);
  // The first rank's labels are all ignored, and the samples have unequal numbers of valid ones.
  const at::Tensor labels = tokens.clone();
  labels.slice(1, 0, 20).fill_(kNone);
  labels[0].slice(0, 0, 33).fill_(kNone);

  const TinyModel whole;
  const at::Tensor logits =
      whole.logits(tokens.to(device()), at::arange(37, device()), [&](const at::Tensor& x) {
        return dense_attention()(x, x, x, {.causal = true, .document_ids = documents.to(device())});
      });
  const at::Tensor targets = labels.slice(1, 1).clone();
  targets.select(1, 29).fill_(kNone);
  const at::Tensor expected =
      at::cross_entropy_loss(logits.slice(1, 0, -1).flatten(0, 1), targets.flatten().to(device()));
  expected.backward();

  for (const auto& [sequence, model_size] : mesh_sizes()) {
    if (model_size > 1) continue;
    const Mesh& on = mesh(sequence);
    const auto own = [&](const at::Tensor& all) {
      return all.chunk(on.data().size())[on.data().rank()];
    };
    const TinyModel model;
    const at::Tensor loss = model.loss(
        on, {.tokens = own(tokens), .labels = own(labels), .document_ids = own(documents)});
    loss.backward();
    reduce_gradients(on, model.weights);
    EXPECT_LE(distance(loss, expected), 1e-4);
    for (const int n : {0, 1}) {
      EXPECT_LE(distance(model.weights[n].grad(), whole.weights[n].grad()), 1e-5);
    }
  }
}

TEST(Training, ABatchWithNoValidLabelGivesZeroLossAndGradients) {
  const Mesh& on = mesh(world_size());
  const TinyModel model;
  // With four ranks or more, some also have no tokens.
  const at::Tensor loss =
      model.loss(on, {.tokens = row({1, 2, 3}), .labels = row({kNone, kNone, kNone})});
  loss.backward();
  reduce_gradients(on, model.weights);
  EXPECT_EQ(loss.item<double>(), 0);
  for (const at::Tensor& weight : model.weights) EXPECT_FALSE(weight.grad().any().item<bool>());
}

TEST(Training, SumsBfloat16GradientsInFloat32) {
  // In bfloat16, 256 + 1 is 256.
  const at::Tensor weight = leaf(at::full({1000}, 0, at::kBFloat16));
  weight.mutable_grad() = weight.new_full({1000}, world_rank() == 0 ? 256 : 1);
  reduce_gradients(mesh(world_size()), {weight});
  EXPECT_TRUE(weight.grad().equal(weight.new_full({1000}, 255 + world_size())));
}

TEST(Training, ReducesTiedGradientsOnceAndThoseThatOnlySomeRanksHave) {
  const Tensors weights{leaf(at::full({3, 2}, 0.0)), leaf(at::full({2}, 0.0)),
                        leaf(at::full({2}, 0.0, at::kDouble))};
  if (world_rank() == 0) weights[0].mutable_grad() = at::arange(6.0, device()).view({2, 3}).t();
  weights[2].mutable_grad() = weights[2].new_ones({2});
  reduce_gradients(mesh(world_size()), {weights[2], weights[0], weights[1], weights[2]});
  EXPECT_TRUE(weights[0].grad().cpu().equal(at::arange(6.0).view({2, 3}).t()));
  EXPECT_FALSE(weights[1].grad().defined());
  EXPECT_EQ(weights[2].grad().sum().item<double>(), 2 * world_size());
}

class CountsForwards final : public Backend {
 public:
  [[nodiscard]] std::vector<std::string> features() const override { return {"causal", "ring"}; }
  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    ++forwards;
    return tiled_.forward(problem);
  }
  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    return tiled_.backward(problem, inputs);
  }

  mutable int forwards = 0;

 private:
  const Backend& tiled_ = *attention::built_in(Kernel::kTiled).backend;
};

// With the identity as the hidden states, the weight is the logits, and so is its gradient theirs.
TEST(Training, TheLinearLossRoundsTheGradientOfSixteenBitLogitsOnce) {
  constexpr int64_t kRows = 16;
  // In float32, ATen's sum over such a row is off by up to 4e-6, which shows in p - 1.
  constexpr double kOfTheSum = 64 * 5e-6;
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const auto& [vocabulary, softcap] :
         {std::pair{40, std::optional<double>()}, {20008, {}}, {20008, 5.0}, {1001, 5.0}}) {
      const at::Tensor weight = Case({1, vocabulary, 1, 1, kRows}, type).q.squeeze().mul(4);
      const at::Tensor labels = at::arange(kRows).mul(vocabulary / kRows).add(3);
      labels[2].fill_(kIgnoredLabel);
      weight[3][0].fill_(30);  // Nearly certain.
      const at::Tensor bias = weight.new_zeros({vocabulary});
      bias.slice(0, 0, 3).fill_(-INFINITY);

      const at::Tensor wide = weight.to(at::kDouble).requires_grad_();
      at::Tensor logits = wide.t().add(bias);
      if (softcap) logits = logits.div(*softcap).tanh().mul(*softcap);
      const at::Tensor right = at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum);
      right.mul(64).backward();

      const at::Tensor own = leaf(weight);
      const at::Tensor loss =
          detail::linear_cross_entropy(at::eye(kRows, own.options()), own, labels.to(device()),
                                       {.bias = bias.to(device()), .softcap = softcap});
      loss.mul(64).backward();
      EXPECT_LT(distance(loss, right), 1e-6 * right.item<double>());
      const double rounding = type == at::kHalf ? 0x1p-11 : 0x1p-8;
      EXPECT_TRUE(
          own.grad().to(at::kCPU, at::kDouble).allclose(wide.grad(), 1.05 * rounding, kOfTheSum))
          << type << ", vocabulary " << vocabulary;
    }
  }
}

TEST(Training, RecomputesALayerInTilesButNotItsAttention) {
  const int heads = 2 * world_size();
  const Case problem({2, 11 + world_rank(), heads}, at::kDouble, {}, world_rank());
  const auto backend = std::make_shared<CountsForwards>();
  for (const int ring : {1, world_size()}) {
    const detail::Layer layer(with_ring(mesh(world_size()), ring), heads, heads, false,
                              experimental::attention_on("counts", backend), /*head_chunks=*/2);
    const at::Tensor gain = leaf(problem.k[0][0]);
    int64_t most_tokens = 0;
    const at::Tensor by_token = problem.v.to(device());
    const auto counted = [&](const at::Tensor& x) {
      most_tokens = std::max(most_tokens, x.size(0) * x.size(1));
      return x;
    };
    const detail::LayerParts parts{
        .before =
            [&](const at::Tensor& x, int64_t first) {
              return Tensors{counted(x).mul(gain), x.add(by_token.narrow(1, first, x.size(1))),
                             x.sin()};
            },
        .across_tokens =
            [&](const Tensors& qkv) { return layer.forward(qkv, {.causal = true}, nullptr, true); },
        .after = [&](const at::Tensor& x, const at::Tensor& attended,
                     bool /*needs_values*/) { return counted(x).add(attended.mul(gain).tanh()); }};
    const auto results_of = [&](const auto& function) {
      most_tokens = backend->forwards = 0;
      const at::Tensor x = leaf(problem.q);
      const at::Tensor out = function(function(function(x)));
      out.backward(problem.grad_out.to(device()));
      return Tensors{out.detach(), x.grad(), std::exchange(gain.mutable_grad(), {})};
    };
    const Tensors right = results_of(parts);
    const int once = backend->forwards;
    const auto store = [] { return std::make_shared<detail::HostStore>(); };
    for (const detail::Recomputation& how : std::vector<detail::Recomputation>{
             {true, 8}, {false, 8}, {true, 1000}, {true, 8, store()}, {false, 1000, store()}}) {
      const Tensors results =
          results_of([&](const at::Tensor& x) { return detail::recomputed(x, parts, how); });
      for (size_t n = 0; n < right.size(); ++n) EXPECT_LT(distance(results[n], right[n]), 1e-12);
      EXPECT_EQ(backend->forwards, how.keeps_attention ? once : 2 * once);
      EXPECT_EQ(most_tokens, std::min(how.tile_tokens, 2 * problem.shape.length));
    }
  }
}

}  // namespace
}  // namespace seqweave::test
