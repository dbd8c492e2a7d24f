#include "attention/backends/aten/score_rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/List.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "attention/kernels/dropout.h"
#include "attention/spec/selection.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

/// 32-bit words in an int64 tensor, with the operators that kernels/dropout.h uses.
struct Words {
  at::Tensor values;

  Words operator^(const Words& other) const { return {values.bitwise_xor(other.values)}; }
  Words operator^(int64_t other) const { return {values.bitwise_xor(other)}; }
  Words operator&(int64_t other) const { return {values.bitwise_and(other)}; }
  Words operator*(int64_t other) const { return {values.mul(other)}; }
  Words operator>>(int64_t bits) const { return {values.bitwise_right_shift(bits)}; }
};

/// `array[indices...]`, where a dimension of size 1 stands for any index.
c10::List<std::optional<at::Tensor>> broadcast_index(const at::Tensor& array,
                                                     const Tensors& indices) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& index : indices) {
    const bool is_shared = array.size(static_cast<int64_t>(list.size())) == 1;
    list.push_back(is_shared ? index.new_zeros({1, 1, 1, 1}) : index);
  }
  return list;
}

at::Tensor look_up(const at::Tensor& array, const Tensors& indices) {
  return array.index(broadcast_index(array, indices));
}

}  // namespace

at::Tensor along(int64_t dim, const at::Tensor& vector) {
  std::vector<int64_t> sizes(4, 1);
  sizes[dim] = vector.numel();
  return vector.view(sizes);
}

at::Tensor either(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined()) return b;
  return b.defined() ? a.logical_or(b) : a;
}

void add_in_order(const at::Tensor& whole, int64_t dim, const at::Tensor& index,
                  const at::Tensor& part) {
  // Each of the two operations uses atomic additions on the other device.
  if (whole.is_cpu()) {
    whole.index_add_(dim, index, part);
    return;
  }
  c10::List<std::optional<at::Tensor>> indices;
  indices.resize(dim);
  indices.push_back(index);
  whole.index_put_(indices, part, /*accumulate=*/true);
}

at::Tensor index_tensor(const std::vector<int64_t>& values, const at::Tensor& like) {
  const auto jumps = [](int64_t value, int64_t next) { return next != value + 1; };
  if (!values.empty() && std::ranges::adjacent_find(values, jumps) == values.end()) {
    return counting(values.front(), std::ssize(values), like);
  }
  const at::Tensor host = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, host.mutable_data_ptr<int64_t>());
  return host.to(like.device(), at::kLong, /*non_blocking=*/true);
}

at::Tensor counting(int64_t first, int64_t count, const at::Tensor& like) {
  return at::arange(first, first + count, like.options().dtype(at::kLong));
}

at::Tensor counting(const std::vector<TokenRun>& runs, const at::Tensor& like) {
  if (runs.size() == 1) return counting(runs.front().first, runs.front().length, like);
  Tensors parts{counting(0, 0, like)};
  for (const TokenRun& run : runs) parts.push_back(counting(run.first, run.length, like));
  return at::cat(parts);
}

ScoreRules::ScoreRules(const Problem& problem)
    : problem_(problem),
      options_(problem.spec.options),
      query_positions_(counting(problem.spec.queries.positions, problem.q)),
      key_positions_(counting(problem.spec.keys.positions, problem.q)),
      samples_(along(0, counting(0, problem.q.size(0), problem.q))),
      spans_(key_spans(problem.spec)) {}

at::Tensor ScoreRules::outside_band(const ScoreIndex& index) const {
  const kernels::Band band = band_of(problem_.spec);
  at::Tensor ahead = index.keys.gt(index.queries.add(band.after));
  if (band.before == kernels::kMaxSequenceLength) return ahead;
  return ahead.logical_or(index.keys.lt(index.queries.sub(band.before)));
}

at::Tensor ScoreRules::outside_spans(const ScoreIndex& index) const {
  if (!spans_.starts.defined()) return {};
  const Tensors keys{samples_, index.keys};
  // Padding alone is the same for all queries.
  if (!options_.seen_by.defined() && !options_.document_ids.defined()) {
    return look_up(options_.key_mask, keys).logical_not();
  }
  at::Tensor hidden;
  for (int64_t n = 0; n < spans_.starts.size(2); ++n) {
    const at::Tensor outside =
        index.queries.lt(look_up(spans_.starts.select(2, n), keys))
            .logical_or(index.queries.ge(look_up(spans_.ends.select(2, n), keys)));
    hidden = n == 0 ? outside : hidden.logical_and(outside);
  }
  return hidden;
}

at::Tensor ScoreRules::outside_layout(const ScoreIndex& index) const {
  if (!options_.layout) return {};
  const BlockLayout& layout = options_.layout.value();
  if (!layout_blocks_.defined()) layout_blocks_ = layout.to_dense().to(problem_.q.device());
  return look_up(layout_blocks_, {index.heads, index.queries.floor_divide(layout.block()),
                                  index.keys.floor_divide(layout.block())})
      .logical_not();
}

at::Tensor ScoreRules::selected(const std::vector<int64_t>& heads, const at::Tensor& tokens) const {
  const Selection& selection = options_.selection.value();
  const at::Tensor rows =
      selection.sharded
          ? tokens
          : query_positions_.index_select(0, tokens).floor_divide(selection.query_block);
  Tensors of_heads;
  for (const int64_t head : heads) {
    of_heads.push_back(
        selection.indices.select(1, selection_head(problem_.spec, head)).index_select(1, rows));
  }
  const at::Tensor blocks = at::stack(of_heads, 1).to(at::kLong);
  const int64_t count = count_blocks(problem_.spec.keys.length, selection.key_block);
  return blocks.masked_fill(blocks.lt(0), count).clamp_max(count);
}

at::Tensor ScoreRules::capped(const at::Tensor& scores) const {
  return options_.softcap
             ? scores.div(options_.softcap.value()).tanh().mul(options_.softcap.value())
             : scores;
}

at::Tensor ScoreRules::cap_derivative(const at::Tensor& capped_scores) const {
  return capped_scores.div(options_.softcap.value()).square_().neg_().add_(1);
}

at::Tensor ScoreRules::alibi_penalty(const ScoreIndex& index, at::ScalarType type) const {
  const at::Tensor queries = index.queries.add(query_offset(problem_.spec));
  const at::Tensor distances = queries.sub(index.keys).abs_().to(type);
  const at::Tensor slopes = options_.alibi_slopes.reshape({-1, problem_.spec.num_heads});
  return distances.mul(look_up(slopes, {samples_, index.heads}).to(type));
}

at::Tensor ScoreRules::bias(const ScoreIndex& index) const {
  return look_up(options_.bias, {samples_, index.heads, index.queries, index.keys});
}

void ScoreRules::add_bias_gradient(const at::Tensor& grad_bias, const ScoreIndex& index,
                                   const at::Tensor& grad_scores) const {
  const auto places =
      broadcast_index(grad_bias, {samples_, index.heads, index.queries, index.keys});
  std::vector<int64_t> sizes(4, 1);
  for (const std::optional<at::Tensor> place : places) {
    sizes = at::infer_size(sizes, place.value().sizes());
  }
  grad_bias.index_put_(places, grad_scores.sum_to_size(sizes), /*accumulate=*/true);
}

at::Tensor ScoreRules::dropout_gain(const ScoreIndex& index, at::ScalarType type) const {
  namespace dropout = kernels::dropout;
  const Words seed{options_.dropout_seed.reshape({})};
  const Words samples{samples_.add(problem_.spec.first_sample)};
  const auto token_keys = [&](Side side, const at::Tensor& positions) {
    const Words stream = dropout::stream(side, seed & dropout::kLow32, seed >> 32 & dropout::kLow32,
                                         samples, Words{index.heads});
    return dropout::token_key(stream, Words{positions});
  };
  const Words draws =
      dropout::draw(token_keys(Side::kQueries, index.queries), token_keys(Side::kKeys, index.keys));
  const int64_t threshold = dropout::threshold(options_.dropout.value());
  return draws.values.ge(threshold).to(type).mul_(1 / (1 - options_.dropout.value()));
}

}  // namespace seqweave::attention
