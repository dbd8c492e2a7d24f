#include "tests/mpi/reference.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>

#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "tests/mpi/harness.h"

namespace seqweave::test {
namespace {

template <class Rule>
at::Tensor tabulate(const Shape& shape, const Rule& rule) {
  at::Tensor table = at::empty({shape.batch, shape.heads, shape.length, shape.length}, at::kBool);
  auto* cell = table.data_ptr<bool>();
  for (int64_t b = 0; b < shape.batch; ++b) {
    for (int64_t h = 0; h < shape.heads; ++h) {
      for (int64_t i = 0; i < shape.length; ++i) {
        for (int64_t j = 0; j < shape.length; ++j) *cell++ = rule(b, h, i, j);
      }
    }
  }
  return table;
}

at::Tensor visible_scores(const Case& problem) {
  const Shape& shape = problem.shape;
  const AttentionOptions& options = problem.options;
  const int64_t length = shape.length;
  std::optional<BlockLayout> layout = options.layout;
  bool unidirectional = false;
  if (const auto& config = options.sparsity) {
    layout = BlockLayout::from_config(*config, shape.heads, length);
    unidirectional = config->mode != SparsityMode::kDense &&
                     config->unidirectional.value_or(config->mode == SparsityMode::kLocal);
  }
  const bool causal = options.causal.value_or(unidirectional);
  const int64_t window = options.window.value_or(length);
  const int64_t block = layout ? layout->block() : length + 1;
  const at::Tensor blocks =
      layout ? layout->to_dense() : at::full({shape.heads, 1, 1}, 1, at::kBool);
  const auto is_set = blocks.accessor<bool, 3>();
  const bool* real = options.key_mask.defined() ? options.key_mask.data_ptr<bool>() : nullptr;
  std::vector<int64_t> document(shape.batch * length);
  if (options.document_ids.defined()) {
    const auto* ids = options.document_ids.data_ptr<int64_t>();
    for (size_t n = 1; n < document.size(); ++n) {
      document[n] = document[n - 1] + (ids[n] != ids[n - 1] ? 1 : 0);
    }
  }
  return tabulate(shape, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
    return (!causal || j <= i) && std::abs(i - j) < window && is_set[h][i / block][j / block] &&
           (real == nullptr || real[b * length + j]) &&
           document[b * length + i] == document[b * length + j];
  });
}

uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16U) * 0x21f0aaadU;
  x = (x ^ x >> 15U) * 0x735a2d97U;
  return x ^ x >> 15U;
}

at::Tensor uniform(at::IntArrayRef sizes, Random& random) {
  return at::rand(sizes, at::detail::createCPUGenerator(random.between(0, 1 << 30)));
}

double rms_over_ranks(const at::Tensor& values, const at::Tensor& exact) {
  std::array sums{values.to(at::kCPU, at::kDouble).sub(exact).square().sum().item<double>(),
                  static_cast<double>(exact.numel())};
  MPI_Allreduce(MPI_IN_PLACE, sums.data(), sums.size(), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return std::sqrt(sums[0] / sums[1]);
}

void add_random_layout(Random& random, const Shape& shape, AttentionOptions& options) {
  if (!random.one_in(3)) {
    options.sparsity = random.sparsity();
    return;
  }
  const int64_t block = random.pick({16, 32});
  const int64_t n = (shape.length + block - 1) / block;
  options.layout =
      BlockLayout::from_dense(uniform({shape.heads, n, n}, random).lt(0.5), block, shape.length);
}

}  // namespace

Case::Case(const Shape& sizes, at::ScalarType dtype, AttentionOptions given, uint64_t seed)
    : shape(sizes), type(dtype), options(std::move(given)) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const auto draw = [&](int64_t heads) {
    return at::randn({shape.batch, shape.length, heads, shape.dim}, generator).to(type);
  };
  q = draw(shape.heads);
  k = draw(shape.kv_heads);
  v = draw(shape.kv_heads);
  grad_out = draw(shape.heads);
}

Case Case::random(Random& random, Shape shape, at::ScalarType dtype) {
  // Over a handful of tokens the plain version's error is luck, and no measure for a bound.
  while (shape.batch * shape.length < 64) shape.batch *= 2;
  AttentionOptions options;
  const std::vector<int64_t> per_token{shape.batch, shape.length};
  if (!random.one_in(3)) options.causal = random.one_in(2);
  if (random.one_in(3)) options.scale = random.between(2, 12) / 8.0 / std::sqrt(shape.dim);
  if (random.one_in(3)) options.window = random.between(1, static_cast<int>(shape.length) + 1);
  if (random.one_in(2)) add_random_layout(random, shape, options);
  if (random.one_in(4)) {
    // Scattered, and in runs long enough to empty whole tiles.
    options.key_mask =
        uniform(per_token, random)
            .lt(0.8)
            .logical_and(uniform(per_token, random).lt(0.02).cumsum(1).remainder(2).eq(0));
  }
  if (random.one_in(4)) {
    // Ids come back, and are a new document each time.
    options.document_ids = uniform(per_token, random).lt(0.02).cumsum(1).remainder(2);
  }
  if (random.one_in(4)) {
    options.dropout = random.pick({0.1, 0.5});
    options.dropout_seed = at::full({1}, random.between(-9, 9) * 0x0123456789abcdef, at::kLong);
  }
  if (random.one_in(6)) {
    std::vector<int64_t> sizes{shape.batch, shape.heads, shape.length, shape.length};
    for (int dim = 0; dim < 3; ++dim) sizes[dim] = random.one_in(2) ? 1 : sizes[dim];
    options.bias = uniform(sizes, random).mul(3).to(dtype);
  }
  if (random.one_in(5)) options.softcap = random.pick({1.5, 30.0});
  if (random.one_in(5)) options.alibi_slopes = uniform({shape.heads}, random).mul(0.2);
  if (random.one_in(4))
    options.sinks = uniform({shape.heads}, random).mul(8).sub(3).to(sum_type(dtype));
  return {shape, dtype, options, static_cast<uint64_t>(random.between(0, 1 << 30))};
}

std::string Case::describe() const {
  return fmt::format(
      "q {}, {} KV heads, causal {}, window {}, dropout {}, layout {}, padding {}, documents {}, "
      "bias {}, softcap {}, ALiBi {}, sinks {}, deterministic {}",
      q, shape.kv_heads, options.causal.value_or(false), options.window.value_or(0),
      options.dropout.value_or(0), options.layout || options.sparsity, options.key_mask.defined(),
      options.document_ids.defined(), options.bias, options.softcap.value_or(0),
      options.alibi_slopes.defined(), options.sinks.defined(),
      options.deterministic.value_or(false));
}

at::Tensor kept_weights(const Shape& shape, double probability, int64_t seed) {
  const auto low = static_cast<uint32_t>(seed);
  const auto high = static_cast<uint32_t>(static_cast<uint64_t>(seed) >> 32U);
  return tabulate(shape, [&](uint32_t b, uint32_t h, uint32_t i, uint32_t j) {
    const auto key = [&](uint32_t start, uint32_t position) {
      return mix(mix(mix(mix(start) ^ b) ^ h) ^ mix(position));
    };
    return mix(key(mix(low ^ 1U) ^ high, i) ^ key(mix(high ^ 2U) ^ low, j)) >=
           std::floor(probability * 0x1p32);
  });
}

Tensors plain_attention(const Case& problem, at::ScalarType type, c10::Device device) {
  const Shape& shape = problem.shape;
  const AttentionOptions& options = problem.options;
  Tensors inputs{problem.q, problem.k, problem.v};
  if (options.bias.defined()) inputs.push_back(options.bias);
  if (options.sinks.defined()) inputs.push_back(options.sinks);
  for (at::Tensor& input : inputs) input = input.to(device, type).detach().requires_grad_();
  const auto by_head = [&](const at::Tensor& x) {
    return x.repeat_interleave(shape.heads / x.size(2), 2).transpose(1, 2);
  };

  at::Tensor scores = by_head(inputs[0])
                          .matmul(by_head(inputs[1]).mT())
                          .mul(options.scale.value_or(1 / std::sqrt(shape.dim)));
  if (options.softcap) scores = scores.div(*options.softcap).tanh().mul(*options.softcap);
  if (options.alibi_slopes.defined()) {
    const at::Tensor positions = at::arange(shape.length, at::device(device).dtype(at::kDouble));
    const at::Tensor distances = positions.sub(positions.unsqueeze(1)).abs();
    scores = scores.sub(distances.mul(options.alibi_slopes.to(device).view({-1, 1, 1})).to(type));
  }
  if (options.bias.defined()) scores = scores.add(inputs[3]);
  const at::Tensor visible = visible_scores(problem).to(device);
  const at::Tensor has_keys = visible.any(-1, /*keepdim=*/true);
  scores = scores.masked_fill(visible.logical_not().logical_and(has_keys), -INFINITY);
  if (options.sinks.defined()) {
    scores = at::cat(
        {scores, inputs.back().view({-1, 1, 1}).expand({shape.batch, -1, shape.length, 1})}, -1);
  }
  const at::Tensor all_weights = scores.softmax(-1).mul(has_keys);
  at::Tensor weights = all_weights.narrow(-1, 0, shape.length);
  if (const double dropout = options.dropout.value_or(0); dropout > 0) {
    const at::Tensor kept = kept_weights(shape, dropout, options.dropout_seed.item<int64_t>());
    weights = weights.mul(kept.to(device)).div(1 - dropout);
  }
  const at::Tensor out = weights.matmul(by_head(inputs[2])).transpose(1, 2);
  out.backward(problem.grad_out.to(device, type));

  Tensors results{out.detach()};
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  if (options.sinks.defined()) {
    const at::Tensor terms =
        out.mul(problem.grad_out.to(device, type)).transpose(1, 2).mul(all_weights.slice(-1, -1));
    results.push_back(terms.detach().square().sum(at::IntArrayRef{0, 2, 3}).sqrt());
  }
  for (at::Tensor& result : results) result = result.to(at::kCPU, at::kDouble);
  return results;
}

double distance(const at::Tensor& a, const at::Tensor& b) {
  EXPECT_EQ(a.sizes(), b.sizes());
  if (a.numel() == 0) return 0;
  return a.to(at::kCPU, at::kDouble).sub(b.to(at::kCPU, at::kDouble)).abs().max().item<double>();
}

Expected::Expected(const Case& problem)
    : type_(problem.type), exact_(plain_attention(problem, at::kDouble, device())) {
  if (problem.options.sinks.defined()) {
    grad_sinks_ = exact_.end()[-2];
    grad_sinks_terms_ = exact_.back();
    exact_.resize(exact_.size() - 2);
  }
  plain_ = is_16_bit() ? plain_attention(problem, type_, device()) : exact_;
}

// With one number a head, the plain version's error is luck. The sum's terms each carry a rounding
// of the output, so its error is measured against their root sum of squares.
void Expected::check_sinks(const at::Tensor& actual, int64_t first_head, int64_t heads) const {
  const std::map<at::ScalarType, double> rounding{{at::kDouble, 1e-12},
                                                  {at::kFloat, 2e-5},
                                                  {at::kHalf, 4 * 0x1p-10},
                                                  {at::kBFloat16, 4 * 0x1p-7}};
  for (int64_t head = 0; head < grad_sinks_.numel(); ++head) {
    const bool is_own = head >= first_head && head < first_head + heads;
    EXPECT_NEAR(actual[head].item<double>(), is_own ? grad_sinks_[head].item<double>() : 0,
                is_own ? rounding.at(type_) * grad_sinks_terms_[head].item<double>() : 0)
        << "the gradient of sink " << head;
  }
}

void Expected::check(Tensors actual, const Part& part) const {
  if (actual.size() > exact_.size()) {
    check_sinks(actual.back(), 0, grad_sinks_.numel());
    actual.pop_back();
  }
  constexpr std::array kNames{"out", "dq", "dk", "dv", "dbias"};
  EXPECT_GE(actual.size(), 4U);
  for (size_t n = 0; n < actual.size(); ++n) {
    SCOPED_TRACE(kNames.at(n));
    const at::Tensor& whole = exact_.at(n);
    const at::Tensor exact = part ? part(n, whole) : whole;
    const double wide_rounding =
        (type_ == at::kDouble ? 1e-12 : 2e-5) * std::max(whole.abs().max().item<double>(), 1.0);
    if (!is_16_bit()) {
      EXPECT_LE(distance(actual[n], exact), wide_rounding);
      continue;
    }
    // Twice the plain version's error, in root mean square over all ranks. The float32 term counts
    // only where the plain result happens to be exact, as a dq of all zeros is.
    const at::Tensor plain = part ? part(n, plain_[n]) : plain_[n];
    EXPECT_LE(rms_over_ranks(actual[n], exact),
              std::max(2 * rms_over_ranks(plain, exact), wide_rounding));
    // The same for the largest error, so that no single row can hide. That one hangs on how a few
    // large elements round, so it takes FlashAttention's floor of one such rounding each way.
    const at::Tensor rounded = whole.to(type_);
    const double floor = 2 * distance(rounded.add(0.3).sub(0.3), rounded);
    EXPECT_LE(distance(actual[n], exact),
              std::max(2 * distance(plain_[n], whole) + floor, wide_rounding));
  }
}

}  // namespace seqweave::test
