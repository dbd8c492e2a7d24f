// A caller's backend, and the allow-lists that guard every backend.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <atomic>
#include <map>
#include <set>

#include "attention/backends/choice.h"
#include "attention/spec/resolve.h"
#include "seqweave/masks.h"
#include "seqweave/sharding.h"
#include "src/layer/layer.h"
#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

using Names = std::vector<std::string>;

/// The tiled kernel as a stranger would write it: it knows nothing of the context, and needs even
/// groups.
class Stranger : public Backend {
 public:
  explicit Stranger(Names features) : features_(std::move(features)) {}

  [[nodiscard]] Names features() const override { return features_; }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    beside_transfers += problem.context.await_transfer ? 1 : 0;
    return tiled().forward(bare(problem));
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    return tiled().backward(bare(problem), inputs);
  }

  mutable std::atomic<int> beside_transfers = 0;

 private:
  static const Backend& tiled() { return *attention::built_in(Kernel::kTiled).backend; }

  static Problem bare(Problem problem) {
    const int64_t heads = problem.q.size(2);
    for (int64_t head = 0; head < heads; ++head) {
      EXPECT_EQ(problem.spec.kv_head(head), head * problem.k.size(2) / heads);
    }
    // It tells the tiled kernel, which adds nothing to it, that other steps have further scores.
    problem.context = {.gradient_sums = {.q = problem.context.gradient_sums.q, .k = {}, .v = {}}};
    return problem;
  }

  Names features_;
};

Names shapes() {
  return {"unequal_lengths", "value_dim", "sample_slopes", "lse_gradient"};
}

Names all_options_and(const Names& more) {
  Names names = more;
  attention::for_each_option([&](const auto& row) {
    if (row.feature == row.name) names.emplace_back(row.name);
  });
  return names;
}

LocalAttention stranger(Names features) {
  return experimental::attention_on("stranger", std::make_shared<Stranger>(std::move(features)));
}

/// Calls `visit(feature, options)` with each row of the table in use, for 32 tokens of two heads.
template <class Visit>
void for_each_option_in_use(const Visit& visit) {
  const at::Tensor seed = at::ones({1}, at::kLong);
  const at::Tensor ramp = at::arange(32).unsqueeze(0);
  const SparsityConfig diagonal{
      .mode = SparsityMode::kLocal, .unidirectional = false, .num_sliding_window_blocks = 1};
  const std::map<std::string_view, AttentionOptions> samples{
      {"causal", {.causal = true}},
      {"scale", {.scale = 0.5}},
      {"window", {.window = 5}},
      {"window_sides", {.window_sides = WindowSides{5, 1}}},
      {"dropout", {.dropout = 0.5, .dropout_seed = seed}},
      {"layout", {.layout = BlockLayout::from_config(diagonal, 2, 32)}},
      {"sparsity", {.sparsity = diagonal}},
      {"key_mask", {.key_mask = ramp.ge(9)}},
      {"document_ids", {.document_ids = ramp.floor_divide(9)}},
      {"bias", {.bias = ramp.mul(0.2).view({1, 1, 1, 32})}},
      {"softcap", {.softcap = 0.5}},
      {"alibi_slopes", {.alibi_slopes = at::ones({2})}},
      {"sinks", {.sinks = at::ones({2}).mul(4)}},
      {"deterministic", {.deterministic = true}},
      {"kernel", {.kernel = Kernel::kTiled}},
      {"seen_by", {.seen_by = masks::chunks(32, 5)}},
      {"selection", {.selection = Selection{at::zeros({1, 1, 2, 1}, at::kInt), 16, 16}}},
      {"top_k", {.top_k = TopK{1, 1, 16}}},
      {"extras", {.extras = {{"gain", 2.0}}}}};
  attention::for_each_option([&](const auto& row) {
    if (row.feature.empty()) return;
    SCOPED_TRACE(row.name);
    ASSERT_TRUE(samples.contains(row.name)) << "give the new option a sample here";
    visit(std::string(row.feature), samples.at(row.name));
  });
}

using AllowList = OneRank;

TEST_F(AllowList, RefusesEachOptionThatACallersBackendLeavesOut) {
  const at::Tensor x = at::zeros({1, 32, 2, 16});
  for_each_option_in_use([&](const std::string& feature, const AttentionOptions& options) {
    Names others = all_options_and({});
    std::erase(others, feature);
    expect_error([&] { stranger(others)(x, x, x, options); }, {"stranger", feature, "features()"});
    EXPECT_EQ(stranger({feature})(x, x, x, options).sizes(), x.sizes());
  });
}

TEST_F(AllowList, RefusesEachOptionThatABuiltInKernelLeavesOut) {
  const at::Tensor x = at::zeros({1, 32, 2, 16}, at::kBFloat16);
  std::map<Kernel, std::set<std::string>> refused;
  for_each_option_in_use([&](const std::string& feature, const AttentionOptions& options) {
    if (feature == "kernel") return;
    AttentionSpec spec = attention::resolve(attention::describe_whole({x, x, x}), options);
    // The lists are read before anything asks the GPU, so this runs without one.
    spec.device = {at::kCUDA, 0};
    for (const Kernel kernel : attention::kKernels) {
      if (kernel == Kernel::kAuto || attention::built_in(kernel).features.has(feature)) continue;
      spec.options.kernel = kernel;
      expect_error([&] { static_cast<void>(attention::Backends().choose(spec, {})); },
                   {kernel_name(kernel), "was asked for", feature});
      refused[kernel].insert(feature);
    }
  });
  for (const Kernel kernel : {Kernel::kCudnn, Kernel::kFlashAttention}) {
    EXPECT_TRUE(refused[kernel].contains("dropout") && refused[kernel].contains("document_ids"));
  }
  for (const Kernel kernel : {Kernel::kHopper, Kernel::kPortable}) {
    EXPECT_EQ(refused[kernel], (std::set<std::string>{"extras"}));
  }
  EXPECT_EQ(refused[Kernel::kTiled], std::set<std::string>{"extras"});
}

TEST_F(AllowList, HoldsNoOptionThatABuiltInKernelIgnores) {
  const Case problem({1, 32, 2}, at::kHalf);
  const auto run = [&](Kernel kernel, AttentionOptions options) {
    options.kernel = kernel;
    return flash_attention()(problem.q.to(device()), problem.k.to(device()), problem.v.to(device()),
                             on_device(options));
  };
  std::vector kernels{Kernel::kTiled};
  if (device().is_cuda())
    kernels.insert(kernels.end(), {Kernel::kPortable, Kernel::kFlashAttention});
  if (is_hopper()) kernels.push_back(Kernel::kHopper);
  for_each_option_in_use([&](const std::string& feature, const AttentionOptions& options) {
    for (const Kernel kernel : kernels) {
      if (feature == "deterministic" || !attention::built_in(kernel).features.has(feature))
        continue;
      const at::Tensor out = run(kernel, options);
      EXPECT_GT(distance(out, run(kernel, {})), 0.1) << kernel_name(kernel);
      EXPECT_LT(distance(out, run(Kernel::kTiled, options)), 0.01) << kernel_name(kernel);
    }
  });
}

TEST_F(AllowList, HandsAFunctionOnlyTheFirstOptionsUnlessItAsks) {
  const std::set<std::string> first{"causal",   "scale",        "window", "dropout", "layout",
                                    "key_mask", "document_ids", "bias",   "kernel",  "extras"};
  const at::Tensor x = at::zeros({1, 32, 2, 16});
  const AttentionFunction identity = [](const at::Tensor& q, auto&&...) { return q; };
  for_each_option_in_use([&](const std::string& feature, const AttentionOptions& options) {
    const LocalAttention unaware("unaware", identity);
    if (first.contains(feature)) {
      EXPECT_TRUE(unaware(x, x, x, options).is_same(x));
    } else {
      expect_error([&] { unaware(x, x, x, options); }, {feature, "Accepts"});
    }
    EXPECT_TRUE(
        LocalAttention("asks", identity, {.options = {feature}})(x, x, x, options).is_same(x));
  });
}

TEST_F(AllowList, RefusesEachShapeThatABackendOrAFunctionLeavesOut) {
  const std::map<std::string, Case> samples{
      {"unequal_lengths", {{2, 32, 2, 2, 16, 20}, at::kFloat}},
      {"value_dim", {{2, 32, 2, 2, 16, 32, 8}, at::kFloat}},
      {"sample_slopes", {{2, 32, 2}, at::kFloat, {.alibi_slopes = at::ones({2, 2})}}}};
  const AttentionFunction hand_on = [](auto&&... arguments) {
    return dense_attention()(arguments...);
  };
  for (const auto& [feature, problem] : samples) {
    Names others = all_options_and(shapes());
    std::erase(others, feature);
    expect_error([&] { run_local(stranger(others), problem); },
                 {"stranger", feature, "features()"});
    expect_error([&] { run_local({"unaware", hand_on, {.options = others}}, problem); },
                 {"unaware", feature, "Accepts"});
    Expected(problem).check(run_local(stranger({"alibi_slopes", feature}), problem));
  }
}

TEST_F(AllowList, RefusesOnlyTheGradientOfALogSumExpThatABackendLeavesOut) {
  const at::Tensor x = leaf(at::ones({1, 32, 2, 16}));
  stranger({}).forward_with_lse(x, x, x).out.sum().backward();
  EXPECT_TRUE(x.grad().defined());
  expect_error([&] { stranger({}).forward_with_lse(x, x, x).lse.sum().backward(); },
               {"stranger", "lse_gradient"});
}

TEST_F(AllowList, CountsMasksThatTheCallerDidNotPass) {
  const at::Tensor x = at::zeros({1, 32, 2, 16}, device());
  expect_error(
      [&] { stranger({"layout"})(x, x, x, {.sparsity = SparsityConfig{.unidirectional = true}}); },
      {"causal"});
  const Sharding packed =
      Sharding::from_length(mesh(1), 32, {.document_ids = at::zeros({1, 32}, at::kLong)});
  const detail::Layer layer(mesh(1), 2, 2, false, stranger({"causal"}));
  expect_error([&] { static_cast<void>(layer.forward({x, x, x}, {}, &packed, true)); },
               {"document_ids"});
  expect_error([&] { stranger({})(x, x, x, {}, {2, 0, 1, 0, 64, {{32, 32}}, {{0, 32}}}); },
               {"only whole sequences"});
}

TEST_F(AllowList, TakesOnlyNamesThatExist) {
  expect_error([] { stranger({"casual"}); }, {"\"casual\"", "causal", "ring"});
  expect_error([] { experimental::attention_on("none", nullptr); }, {"null backend"});
}

TEST(OwnBackend, MatchesFloat64InRingsAndChunks) {
  Names features = all_options_and(shapes());
  features.emplace_back("ring");
  const auto backend = std::make_shared<Stranger>(features);
  const LocalAttention attention = experimental::attention_on("stranger", backend);
  Random random(60);
  for (const auto& [sequence, model] : mesh_sizes()) {
    for (int trial = 0; trial < (world_size() > 4 ? 4 : 12); ++trial) {
      SCOPED_TRACE(trial);
      int ring = random.between(1, sequence);
      while (sequence % ring != 0) ++ring;
      const Mesh on = with_ring(mesh(sequence, model), ring);
      const int kv_heads = random.between(1, 3);
      const int heads = kv_heads * model * random.between(sequence / ring, sequence / ring + 2);
      const Case problem = Case::random(
          random, varied(random, {on.data().size(), random.between(1, 150), heads, kv_heads, 8}),
          random.pick({at::kFloat, at::kDouble}));
      check_distributed(on, attention, problem,
                        {.balanced_for = ring, .head_chunks = random.between(1, 3)});
    }
  }
  EXPECT_EQ(backend->beside_transfers > 0, world_size() > 1);
}

TEST(OwnBackend, GetsARingByWhatItDeclares) {
  if (world_size() == 1) GTEST_SKIP() << "needs several ranks";
  experimental::register_backend("rings", std::make_shared<Stranger>(Names{"ring"}));
  experimental::register_backend("stays", std::make_shared<Stranger>(Names{}));
  const auto config_for = [](const char* type) {
    return Config{.sequence_parallel_size = world_size(),
                  .attention = {.types = {type}},
                  .model = {.num_attention_heads = 1},
                  .describes_model = true};
  };
  const Case problem({1, 40, 1}, at::kFloat);
  const Mesh ring =
      Mesh::from_groups({mesh(world_size()).sequence()}, config_for("rings"), device());
  EXPECT_EQ(ring.ring_size(), world_size());
  check_distributed(ring, make_attention(config_for("rings")), problem,
                    {.balanced_for = world_size()});
  const Mesh none = Mesh::from_groups({ring.sequence()}, config_for("stays"), device());
  EXPECT_EQ(none.ring_size(), 1);
  expect_error<ConfigError>(
      [&] { check_distributed(none, make_attention(config_for("stays")), problem); },
      {"stays attention cannot run in a ring"});
}

TEST(OwnBackend, ThatReturnsTheWrongShapeOnOneRankFailsOnAll) {
  struct Sloppy final : Stranger {
    using Stranger::Stranger;
    [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
      ForwardResult result = Stranger::forward(problem);
      if (world_rank() == 0 && problem.spec.options.causal.value()) result.lse = result.lse[0];
      return result;
    }
    [[nodiscard]] Gradients backward(const Problem& problem,
                                     const BackwardInputs& inputs) const override {
      Gradients grads = Stranger::backward(problem, inputs);
      if (world_rank() == 0) grads.k = grads.k.sum(1, /*keepdim=*/true);
      return grads;
    }
  };
  const detail::Layer layer(
      with_ring(mesh(world_size()), world_size()), 2, 2, false,
      experimental::attention_on("sloppy", std::make_shared<Sloppy>(Names{"causal", "ring"})));
  const at::Tensor x = leaf(at::zeros({1, 8, 2, 16}));
  const auto call = [&](bool causal) {
    return layer.forward({x, x, x}, {.causal = causal}, nullptr, true);
  };
  expect_error([&] { call(true); }, {"sloppy", "lse", "[1, 2, 8]"});
  expect_error([&] { call(false).sum().backward(); }, {"sloppy", "dk", "[1, 8, 2, 16]"});
}

}  // namespace
}  // namespace seqweave::test
