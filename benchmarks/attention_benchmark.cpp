// The one-rank layer beside PyTorch's own attention, forward plus backward, in bfloat16, and at 32K
// tokens, 16 heads and head dim 128 unless a row says otherwise. Prints the table of
// docs/performance.md.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <vector>

#include "seqweave/seqweave.h"
#include "support/tensors.h"

namespace seqweave {
namespace {

constexpr int64_t kTokens = 32768;

constexpr int kRounds = 15;

using Attend = std::function<at::Tensor(const Tensors&)>;

struct Contender {
  std::string name;
  Attend attend;
};

Contender ours(AttentionOptions options, Kernel kernel, const at::Tensor& like) {
  options.kernel = kernel;
  const LocalAttention attention = flash_attention().with_defaults(options);
  DistributedAttention layer(Mesh(like.device()), {.num_heads = like.size(2)}, attention);
  const std::string chosen = attention.explain(like, like, like);
  return {.name = "layer, " + chosen.substr(0, chosen.find(" (")),
          .attend = [layer](const Tensors& x) mutable { return layer->forward(x[0], x[1], x[2]); }};
}

Contender pytorch_cudnn(bool causal) {
  return {.name = "PyTorch's cuDNN attention", .attend = [causal](const Tensors& x) {
            at::Context& context = at::globalContext();
            const auto allow_others = [&](bool allow) {
              context.setSDPUseFlash(allow);
              context.setSDPUseMemEfficient(allow);
              context.setSDPUseMath(allow);
            };
            allow_others(false);
            const at::Tensor out = at::scaled_dot_product_attention(
                x[0].transpose(1, 2), x[1].transpose(1, 2), x[2].transpose(1, 2), {}, 0, causal);
            allow_others(true);
            return out.transpose(1, 2);
          }};
}

/// Query-key pairs that the mask leaves in one sample, over all heads.
double attended_pairs(const AttentionOptions& options, int64_t heads, int64_t tokens) {
  const bool causal = options.causal.value_or(false);
  if (options.sparsity) {
    const at::Tensor blocks = BlockLayout::from_config(*options.sparsity, heads, tokens).to_dense();
    const auto side = static_cast<double>(options.sparsity->block);
    if (!causal) return blocks.sum().item<double>() * side * side;
    return blocks.tril(-1).sum().item<double>() * side * side +
           blocks.diagonal(0, 1, 2).sum().item<double>() * side * (side + 1) / 2;
  }
  const int64_t reach = options.window.value_or(tokens);
  const int64_t behind = tokens * reach - reach * (reach - 1) / 2;
  return static_cast<double>(heads * (causal ? behind : 2 * behind - tokens));
}

/// The contenders take turns, so that the GPU's clock treats them alike.
void compare(const std::string& mask, const AttentionOptions& options,
             const std::vector<Contender>& contenders, const Tensors& inputs) {
  std::vector<std::vector<float>> times(contenders.size());
  for (int round = -2; round < kRounds; ++round) {
    for (size_t turn = 0; turn < contenders.size(); ++turn) {
      const size_t n = (turn + round + 2) % contenders.size();
      Tensors qkv(inputs.begin(), inputs.begin() + 3);
      for (at::Tensor& tensor : qkv) tensor = tensor.detach().requires_grad_();
      at::cuda::CUDAEvent start(cudaEventDefault);
      at::cuda::CUDAEvent stop(cudaEventDefault);
      start.record();
      contenders[n].attend(qkv).backward(inputs.back());
      stop.record();
      stop.synchronize();
      if (round >= 0) times[n].push_back(start.elapsed_time(stop));
    }
  }
  const at::Tensor& q = inputs.front();
  const double flops = 3.5 * 4 * static_cast<double>(q.size(0) * q.size(3)) *
                       attended_pairs(options, q.size(2), q.size(1));
  for (size_t n = 0; n < contenders.size(); ++n) {
    std::ranges::sort(times[n]);
    const double median = times[n][kRounds / 2];
    fmt::print("| {} | {} | {:.2f} | {:.0f} |\n", mask, contenders[n].name, median,
               flops / median * 1e-9);
  }
}

/// q, k, v and the gradient of the output.
Tensors random_inputs(at::IntArrayRef sizes) {
  Tensors inputs(4);
  for (at::Tensor& input : inputs) {
    input = at::randn(sizes, at::device(at::kCUDA).dtype(at::kBFloat16));
  }
  return inputs;
}

void run() {
  const Tensors inputs = random_inputs({1, kTokens, 16, 128});
  const at::Tensor& like = inputs.front();
  fmt::print("{}\n\n| Mask | Code | ms | Useful TFLOP/s |\n|---|---|---|---|\n",
             at::cuda::getCurrentDeviceProperties()->name);
  for (const bool causal : {false, true}) {
    const AttentionOptions options{.causal = causal};
    const char* mask = causal ? "causal" : "full";
    compare(mask, options,
            {pytorch_cudnn(causal), ours(options, Kernel::kCudnn, like),
             ours(options, Kernel::kAuto, like)},
            inputs);
  }
  const AttentionOptions causal{.causal = true};
  compare("causal", causal,
          {ours(causal, Kernel::kFlashAttention, like), ours(causal, Kernel::kPortable, like)},
          inputs);
  const AttentionOptions dropout{.causal = true, .dropout = 0.1};
  compare("causal, dropout 0.1", dropout, {ours(dropout, Kernel::kAuto, like)}, inputs);
  const std::vector<std::pair<const char*, AttentionOptions>> masks{
      {"causal, window 4096", {.causal = true, .window = 4096}},
      {"fixed, block 128", {.sparsity = SparsityConfig{.block = 128}}},
      {"fixed, block 64", {.sparsity = SparsityConfig{.block = 64}}},
      {"fixed, block 16", {.sparsity = SparsityConfig{.block = 16}}},
      {"fixed, block 16, causal, 8 per-head patterns",
       {.causal = true,
        .sparsity = SparsityConfig{.different_layout_per_head = true,
                                   .unidirectional = true,
                                   .num_local_blocks = 8,
                                   .num_different_global_patterns = 8}}},
      {"bigbird, block 64, 3 random blocks",
       {.sparsity =
            SparsityConfig{.mode = SparsityMode::kBigBird, .block = 64, .num_random_blocks = 3}}},
      {"bslongformer, block 16", {.sparsity = SparsityConfig{.mode = SparsityMode::kLongformer}}}};
  for (const auto& [mask, options] : masks) {
    // Apart, because the slower kernel would let the GPU cool for the faster.
    for (const Kernel kernel : {Kernel::kAuto, Kernel::kPortable})
      compare(mask, options, {ours(options, kernel, like)}, inputs);
  }
  // The choice of kernel for dense masks should hold at other shapes too.
  for (const auto& [batch, tokens, heads, dim] : {std::array<int64_t, 4>{16, 1024, 16, 128},
                                                  {4, 8192, 16, 128},
                                                  {16, 1024, 32, 64},
                                                  {1, kTokens, 32, 64}}) {
    const Tensors others = random_inputs({batch, tokens, heads, dim});
    for (const bool is_causal : {false, true}) {
      const AttentionOptions options{.causal = is_causal};
      compare(fmt::format("{}, {}", is_causal ? "causal" : "full", others.front().sizes().vec()),
              options, {pytorch_cudnn(is_causal), ours(options, Kernel::kAuto, others.front())},
              others);
    }
  }
}

}  // namespace
}  // namespace seqweave

int main() {
  try {
    seqweave::run();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attention_benchmark: %s\n", error.what());
    return 1;
  }
}
