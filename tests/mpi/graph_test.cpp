// The layer, forward and backward, in a CUDA graph.
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/arange.h>
#include <c10/cuda/CUDAGuard.h>

#include "launcher/runtime/gpu.h"
#include "src/layer/layer.h"
#include "tests/mpi/harness.h"
#include "tests/mpi/random_masks.h"

namespace seqweave::test {
namespace {

constexpr Shape kShape{1, 400, 16, 8, 64};

/// Captures one case and replays it with the values and masks of another. With `rule`, the layer
/// must find that case's selection itself.
void check_replay(const Mesh& on, const Case& captured, const Case& replayed,
                  const std::optional<TopK>& rule) {
  SCOPED_TRACE(on.ring_size());
  const at::Tensor ids = captured.options.document_ids;
  const Sharding sharding =
      shard_batch(on, {.tokens = ids, .document_ids = ids, .static_shapes = true}).sharding;
  const auto shards = [&](const Case& problem) {
    Tensors tensors{problem.q, problem.k, problem.v, problem.grad_out};
    for (at::Tensor& tensor : tensors) tensor = sharding.shard(tensor).to(device());
    return tensors;
  };
  const Tensors inputs = shards(captured);
  AttentionOptions options = on_device(captured.options);
  options.document_ids.reset();
  options.top_k = rule;
  const detail::Layer layer(on, kShape.heads, kShape.kv_heads, false, flash_attention(), 2);
  const auto step = [&] {
    const Tensors qkv{leaf(inputs[0]), leaf(inputs[1]), leaf(inputs[2])};
    const at::Tensor out = layer.forward(qkv, options, &sharding, true);
    out.backward(inputs[3]);
    return Tensors{out.detach(), qkv[0].grad(), qkv[1].grad(), qkv[2].grad()};
  };

  launcher::gpu::synchronize();
  const c10::cuda::CUDAStreamGuard stream(c10::cuda::getStreamFromPool());
  step();
  launcher::gpu::synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensors results = step();
  graph.capture_end();

  const Tensors new_inputs = shards(replayed);
  for (size_t n = 0; n < inputs.size(); ++n) inputs[n].copy_(new_inputs[n]);
  sharding.document_ids().copy_(replayed.options.document_ids);
  if (options.seen_by.defined()) options.seen_by.copy_(replayed.options.seen_by);
  if (options.selection)
    options.selection->indices.copy_(replayed.options.selection.value().indices);
  graph.replay();
  launcher::gpu::synchronize();
  Expected(replayed).check(results,
                           [&](size_t, const at::Tensor& whole) { return sharding.shard(whole); });
}

class Graph : public testing::Test {
 protected:
  void SetUp() override {
    if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  }

  static Case with_documents(int64_t length) {
    const at::Tensor ids = at::arange(kShape.length).floor_divide(length).unsqueeze(0);
    return {kShape,
            at::kBFloat16,
            {.causal = true, .document_ids = ids},
            static_cast<uint64_t>(length)};
  }

  void check_on_each_ring(const std::optional<TopK>& rule = {}) const {
    for (int ring = 1; ring <= world_size(); ++ring) {
      if (world_size() % ring != 0) continue;
      check_replay(with_ring(mesh(world_size()), ring), captured, replayed, rule);
    }
  }

  Case captured = with_documents(10);
  Case replayed = with_documents(170);
};

TEST_F(Graph, ReplaysTheLayerOnNewValuesAndDocuments) {
  check_on_each_ring();
}

TEST_F(Graph, ReplaysTheLayerOnNewSpansAndSelections) {
  Random random(150);
  for (AttentionOptions* options : {&captured.options, &replayed.options}) {
    options->seen_by =
        drawn({1, kShape.keys, 2, 2}, [&](int64_t) { return random.between(0, 400); });
    options->selection = Selection{
        drawn({1, kShape.heads, 13, 4}, [&](int64_t) { return random.between(-1, 9); }), 32, 48};
  }
  check_on_each_ring();
}

TEST_F(Graph, ReplaysTheLayerOnANewSelectionByToken) {
  Random random(151);
  // The unused indices make the kernels work in several chunks, whose launches overlap.
  constexpr int64_t kWidth = 512;
  const auto index = [&](int64_t n) { return n % kWidth < 4 ? random.between(-1, 9) : -1; };
  for (AttentionOptions* options : {&captured.options, &replayed.options}) {
    options->selection =
        Selection{drawn({1, kShape.kv_heads, kShape.length, kWidth}, index), 1, 48};
  }
  check_on_each_ring();
}

TEST_F(Graph, ReplaysTopKWithANewChoice) {
  const TopK rule{3, 32, 32};
  captured.options.causal = replayed.options.causal = false;
  replayed.options.selection = plain_choice(replayed, rule);
  check_on_each_ring(rule);
}

}  // namespace
}  // namespace seqweave::test
