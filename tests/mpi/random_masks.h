// Random spans, selections and TopK rules, and the choice that TopK should make.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <limits>

#include "tests/mpi/reference.h"

namespace seqweave::test {

template <class Draw>
at::Tensor drawn(at::IntArrayRef sizes, const Draw& draw) {
  at::Tensor values = at::empty(sizes, at::kLong);
  for (int64_t n = 0; n < values.numel(); ++n) values.data_ptr<int64_t>()[n] = draw(n);
  return values;
}

/// Wide enough now and then to overflow 32 bits, or to be a valid index once cut to them.
inline int64_t wild_or(Random& random, int least, int most) {
  using Limits = std::numeric_limits<int64_t>;
  return random.one_in(40) ? random.pick({Limits::min(), Limits::max(), int64_t{1} << 32})
                           : random.between(least, most);
}

/// Unrelated from key to key, or short and near their keys, which leaves whole tiles empty.
inline at::Tensor random_spans(Random& random, const Shape& shape) {
  const int length = static_cast<int>(shape.length);
  const int64_t count = random.between(1, 2);
  const bool are_short = random.one_in(2);
  const int far = random.between(-length, length);
  return drawn({random.one_in(2) ? 1 : shape.batch, shape.keys, count, 2}, [&](int64_t n) {
    if (!are_short) return wild_or(random, -9, length + 9);
    const int64_t key = n / (2 * count) % shape.keys;
    return key + n / 2 % count * far + (n % 2 * 2 - 1) * random.between(-2, 20);
  });
}

inline Selection random_selection(Random& random, const Shape& shape) {
  Selection selection{{}, random.pick({1, 1, 16, 48, 144}), random.pick({16, 16, 48, 64, 320})};
  const int blocks = static_cast<int>(shape.keys / selection.key_block);
  selection.indices = drawn({shape.batch, random.pick({int64_t{1}, shape.kv_heads, shape.heads}),
                             (shape.length - 1) / selection.query_block + 1, random.between(1, 8)},
                            [&](int64_t) { return wild_or(random, -1, blocks + 1); })
                          .to(random.pick({at::kInt, at::kLong}));
  return selection;
}

/// TopK as docs/masks.md says it, a score at a time.
static inline Selection plain_choice(Case problem, const TopK& rule) {
  const Shape& shape = problem.shape;
  AttentionOptions& options = problem.options;
  options.causal = options.causal.value_or(false);
  options.layout.reset();
  options.sparsity.reset();
  const at::Tensor visible = visible_scores(problem);
  const at::Tensor real = options.key_mask.defined()
                              ? options.key_mask
                              : at::ones({shape.batch, shape.keys}, at::kBool);
  const at::Tensor q = problem.q.to(at::kDouble);
  const at::Tensor k = problem.k.to(at::kDouble);
  const auto sees = visible.accessor<bool, 4>();
  const auto is_real = real.accessor<bool, 2>();
  const auto queries = q.accessor<double, 4>();
  const auto keys = k.accessor<double, 4>();
  const auto score = [&](int64_t b, int64_t h, int64_t row, int64_t block) {
    double sum = 0, pairs = 0;
    bool is_seen = false;
    for (int64_t i = row * rule.query_block;
         i < std::min((row + 1) * rule.query_block, shape.length); ++i) {
      for (int64_t j = block * rule.key_block;
           j < std::min((block + 1) * rule.key_block, shape.keys); ++j) {
        if (i + shape.keys - shape.length == j) return HUGE_VAL;
        if (!is_real[b][j]) continue;
        is_seen = is_seen || sees[b][h][i][j];
        pairs += 1;
        for (int64_t d = 0; d < shape.dim; ++d) {
          sum += queries[b][i][h][d] * keys[b][j][h / (shape.heads / shape.kv_heads)][d];
        }
      }
    }
    return is_seen ? sum / pairs : -HUGE_VAL;
  };
  const int64_t rows = (shape.length - 1) / rule.query_block + 1;
  std::vector<std::pair<double, int64_t>> best_first;
  const auto index = [&](int64_t n) -> int64_t {
    if (const int64_t row = n / rule.k; n % rule.k == 0) {
      best_first.clear();
      for (int64_t block = 0; block * rule.key_block < shape.keys; ++block) {
        const double value =
            score(row / rows / shape.heads, row / rows % shape.heads, row % rows, block);
        if (value > -HUGE_VAL) best_first.emplace_back(-value, block);
      }
      std::ranges::sort(best_first);
    }
    return n % rule.k < std::ssize(best_first) ? best_first[n % rule.k].second : -1;
  };
  return {drawn({shape.batch, shape.heads, rows, rule.k}, index), rule.query_block, rule.key_block};
}

/// A problem with any options and some of the three masks, and the options to call it with.
inline std::pair<Case, AttentionOptions> random_case(Random& random, const Shape& shape,
                                                     at::ScalarType type) {
  Case problem = Case::random(random, shape, type);
  AttentionOptions& options = problem.options;
  const int kind = random.between(0, 2);
  if (kind == 0 || random.one_in(3)) options.seen_by = random_spans(random, problem.shape);
  if (kind == 1) options.selection = random_selection(random, problem.shape);
  if (kind != 2) return {problem, options};
  options.causal = options.causal.value_or(false);
  const bool looks_back = options.causal.value() || options.window == 1 ||
                          options.window_sides.value_or(WindowSides{}).right == 0;
  const bool by_token = looks_back || random.one_in(3);
  const TopK rule{random.between(by_token ? 1 : 3, 5), by_token ? 1 : random.pick({16, 32}),
                  random.pick({16, 16, 48})};
  AttentionOptions call = options;
  call.top_k = rule;
  options.selection = plain_choice(problem, rule);
  return {problem, call};
}

}  // namespace seqweave::test
