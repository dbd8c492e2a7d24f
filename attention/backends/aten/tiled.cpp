// Flash attention from ATen operations: any device and type, a bias, and memory linear in the
// length.
#include "attention/backends/aten/tiled.h"

#include <ATen/ops/constant_pad_nd.h>

#include <limits>

#include "attention/backends/aten/selection_walk.h"
#include "attention/backends/aten/tile_walk.h"
#include "attention/backends/kv_groups.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// What to subtract from a row's scores. Zero for a row with no key, where -inf would give NaN.
at::Tensor shift_of(const at::Tensor& row_bound) {
  return row_bound.masked_fill(row_bound.eq(kHidden), 0);
}

/// A row of zeros for each row of `like`.
at::Tensor zero_rows(const at::Tensor& like, int64_t width) {
  return like.new_zeros({like.size(0), like.size(1), like.size(2), width});
}

/// The query heads that share a layout, each with its KV head, as [batch, heads, tokens, dim] in
/// float32 or wider.
class HeadSet {
 public:
  /// `k` and `v` are the problem's, without padding.
  HeadSet(const Problem& problem, const ScoreRules& rules, const at::Tensor& k, const at::Tensor& v,
          const std::vector<int64_t>& heads)
      : problem_(problem),
        options_(problem.spec.options),
        rules_(rules),
        local_heads_(heads),
        heads_(index_tensor(heads, problem.q)) {
    const int64_t group_size = problem.spec.k.group_size;
    const at::Tensor kv_index =
        group_size == 1
            ? heads_
            : heads_.add(problem.spec.heads.first % group_size).floor_divide(group_size);
    scaled_q_ = select(problem.q, heads_).mul_(problem.spec.options.scale.value());
    k_ = select(k, kv_index);
    v_ = select(v, kv_index);
    if (options_.selection) {
      k_ = at::constant_pad_nd(k_, {0, 0, 0, kTileKeys});
      v_ = at::constant_pad_nd(v_, {0, 0, 0, kTileKeys});
    }
    if (problem.spec.options.sinks.defined()) {
      sinks_ = of_own_heads(problem.spec, problem.spec.options.sinks)
                   .index_select(0, heads_)
                   .view({1, -1, 1, 1})
                   .repeat({scaled_q_.size(0), 1, scaled_q_.size(2), 1});
    }
  }

  void forward(const ForwardResult& result) const {
    const at::Tensor out = zero_rows(scaled_q_, v_.size(3));
    const at::Tensor lse = zero_rows(scaled_q_, 1);
    walk([&](const QueryTile& rows) {
      const TokenSet& queries = rows.queries;
      const at::Tensor q = queries.take(scaled_q_);
      const at::Tensor weighted = zero_rows(q, v_.size(3));
      const at::Tensor sum = zero_rows(q, 1);
      at::Tensor max = sum.new_full(sum.sizes(), kHidden);
      if (sinks_.defined()) {
        max.copy_(queries.take(sinks_));
        sum.copy_(max.ne(kHidden));
      }
      rows.for_each_key_tile([&](const KeyTile& tile) {
        const at::Tensor weights = scores(rows, q, tile, tile.keys.take(k_));
        const at::Tensor new_max = max.maximum(weights.amax(-1, /*keepdim=*/true));
        const at::Tensor shift = shift_of(new_max);
        const at::Tensor rescale = max.sub(shift).exp_();
        max = new_max;
        weights.sub_(shift).exp_();
        sum.mul_(rescale).add_(weights.sum(-1, /*keepdim=*/true));
        if (options_.dropout.value() > 0) weights.mul_(dropout_gain(rows, tile));
        weighted.mul_(rescale).add_(weights.matmul(tile.keys.take(v_)));
      });
      // The sum is 0 for a row with no key, and at least 1 otherwise.
      queries.add_to(out, weighted.div_(sum.clamp_min(1)));
      queries.add_to(lse, max.add(sum.log()));
    });
    scatter(result.out, out);
    result.lse.index_copy_(1, heads_, lse.squeeze(-1));
  }

  /// The k and v of `grads` have a head for each query head, and its sinks are each query's share.
  void backward(const BackwardInputs& inputs, const Gradients& grads) const {
    const at::Tensor grad_out = select(inputs.grad_out, heads_);
    const at::Tensor out_dot_grad =
        select(inputs.forward.out, heads_).mul_(grad_out).sum(-1, /*keepdim=*/true);
    if (inputs.grad_lse.defined()) {
      out_dot_grad.sub_(inputs.grad_lse.index_select(1, heads_).unsqueeze(-1));
    }
    const at::Tensor shifts = shift_of(inputs.forward.lse.index_select(1, heads_)).unsqueeze(-1);
    const at::Tensor grad_q = scaled_q_.new_zeros(scaled_q_.sizes());
    const at::Tensor grad_k = k_.new_zeros(k_.sizes());
    const at::Tensor grad_v = v_.new_zeros(v_.sizes());
    walk([&](const QueryTile& rows) {
      const TokenSet& queries = rows.queries;
      const at::Tensor q = queries.take(scaled_q_);
      const at::Tensor grad = queries.take(grad_out);
      const at::Tensor shift = queries.take(shifts);
      const at::Tensor dot = queries.take(out_dot_grad);
      const at::Tensor sum = options_.bias.defined() ? weight_sums(rows, q, shift) : at::Tensor();
      rows.for_each_key_tile([&](const KeyTile& tile) {
        const at::Tensor k = tile.keys.take(k_);
        at::Tensor weights = rules_.capped(q.matmul(k.mT()));
        const at::Tensor slope = options_.softcap ? rules_.cap_derivative(weights) : at::Tensor();
        weights = completed(rows, tile, weights).sub_(shift).exp_();
        if (sum.defined()) weights.div_(sum);
        const at::Tensor grad_scores = grad.matmul(tile.keys.take(v_).mT());
        const at::Tensor gain =
            options_.dropout.value() > 0 ? dropout_gain(rows, tile) : at::Tensor();
        if (gain.defined()) grad_scores.mul_(gain);
        grad_scores.sub_(dot).mul_(weights);
        if (gain.defined()) weights.mul_(gain);
        if (grads.bias.defined()) {
          rules_.add_bias_gradient(grads.bias, rows.index(tile), grad_scores);
        }
        if (slope.defined()) grad_scores.mul_(slope);
        tile.keys.add_to(grad_v, weights.mT().matmul(grad));
        tile.keys.add_to(grad_k, grad_scores.mT().matmul(q));
        queries.add_to(grad_q, grad_scores.matmul(k));
      });
    });
    if (sinks_.defined()) {
      const at::Tensor shares = sinks_.sub(shifts).exp_().mul_(out_dot_grad).neg_();
      grads.sinks.index_copy_(1, heads_, shares.squeeze(-1));
    }
    scatter(grads.q, grad_q.mul_(options_.scale.value()));
    scatter(grads.k, grad_k.narrow(2, 0, problem_.k.size(1)));
    scatter(grads.v, grad_v.narrow(2, 0, problem_.k.size(1)));
  }

 private:
  static at::Tensor select(const at::Tensor& tensor, const at::Tensor& heads) {
    return widened(tensor.transpose(1, 2).index_select(1, heads));
  }

  void scatter(const at::Tensor& whole, const at::Tensor& part) const {
    whole.transpose(1, 2).index_copy_(1, heads_, part.to(whole.scalar_type()));
  }

  void walk(const QueryVisitor& visit) const {
    if (options_.selection) return for_each_selected_tile(problem_, rules_, local_heads_, visit);
    for_each_query_tile(problem_, rules_, local_heads_, visit);
  }

  [[nodiscard]] at::Tensor dropout_gain(const QueryTile& rows, const KeyTile& tile) const {
    return rules_.dropout_gain(rows.index(tile), k_.scalar_type());
  }

  /// One, but for rounding. Beside a bias such as -1e9 on a whole row, the log-sum-exp has lost the
  /// log of the sum, and weights made from it would be far too large.
  [[nodiscard]] at::Tensor weight_sums(const QueryTile& rows, const at::Tensor& q,
                                       const at::Tensor& shift) const {
    const at::Tensor sum = sinks_.defined() ? rows.queries.take(sinks_).sub(shift).exp_()
                                            : shift.new_zeros(shift.sizes());
    rows.for_each_key_tile([&](const KeyTile& tile) {
      sum.add_(
          scores(rows, q, tile, tile.keys.take(k_)).sub_(shift).exp_().sum(-1, /*keepdim=*/true));
    });
    // Where other calls have the rest of the keys, all that is known is that it cannot exceed one.
    const Extent& keys = problem_.spec.keys;
    if (is_ring_step(problem_.context) || held_tokens(keys) < keys.length) return sum.clamp_min(1);
    return sum.masked_fill(sum.eq(0), 1);
  }

  [[nodiscard]] bool inside_band(kernels::Interval queries, kernels::Interval keys) const {
    const kernels::Band band = band_of(problem_.spec);
    return keys.begin >= queries.end - 1 - band.before &&
           keys.end - 1 <= queries.begin + band.after;
  }

  [[nodiscard]] at::Tensor scores(const QueryTile& rows, const at::Tensor& q, const KeyTile& tile,
                                  const at::Tensor& k) const {
    return completed(rows, tile, rules_.capped(q.matmul(k.mT())));
  }

  /// Applies ALiBi, the bias and the masks in place.
  [[nodiscard]] at::Tensor completed(const QueryTile& rows, const KeyTile& tile,
                                     at::Tensor scores) const {
    const ScoreIndex where = rows.index(tile);
    if (options_.alibi_slopes.defined()) scores.sub_(rules_.alibi_penalty(where, k_.scalar_type()));
    if (options_.bias.defined()) scores.add_(rules_.bias(where));
    at::Tensor hidden = either(rules_.outside_spans(where), tile.outside_blocks);
    if (!inside_band(rows.queries.span(), tile.keys.span())) {
      hidden = either(hidden, rules_.outside_band(where));
    }
    if (hidden.defined()) scores.masked_fill_(hidden, kHidden);
    return scores;
  }

  const Problem& problem_;
  const AttentionOptions& options_;
  const ScoreRules& rules_;
  std::vector<int64_t> local_heads_;
  at::Tensor heads_;
  at::Tensor scaled_q_, k_, v_, sinks_;
};

template <class Visit>
void for_each_head_set(const Problem& problem, const Visit& visit) {
  const ScoreRules rules(problem);
  const at::Tensor k = without_padding(problem.spec, problem.k);
  const at::Tensor v = without_padding(problem.spec, problem.v);
  for (const std::vector<int64_t>& heads : heads_by_pattern(problem)) {
    if (!problem.spec.options.deterministic.value()) {
      visit(HeadSet(problem, rules, k, v, heads));
      continue;
    }
    // How a batched product rounds may depend on the size of the batch.
    for (const int64_t head : heads) visit(HeadSet(problem, rules, k, v, {head}));
  }
}

/// For the output or dq.
at::Tensor room_for(const Problem& problem, const Operand& operand) {
  const at::ScalarType type = is_ring_step(problem.context) ? sum_type(operand.type) : operand.type;
  return empty_heads(sizes_of(problem.spec, operand), problem.q.options().dtype(type),
                     is_token_major(problem.q));
}

class TiledBackend final : public Backend {
 public:
  [[nodiscard]] std::vector<std::string> features() const override {
    return {"causal",          "scale",         "window",        "dropout",       "layout",
            "key_mask",        "document_ids",  "bias",          "softcap",       "alibi_slopes",
            "sinks",           "deterministic", "ring",          "uneven_groups", "window_sides",
            "unequal_lengths", "value_dim",     "sample_slopes", "lse_gradient",  "seen_by",
            "selection"};
  }

  [[nodiscard]] ForwardResult forward(const Problem& problem) const override {
    ForwardResult result{.out = room_for(problem, problem.spec.out),
                         .lse = empty_lse(problem.spec)};
    for_each_head_set(problem, [&](const HeadSet& heads) { heads.forward(result); });
    return result;
  }

  [[nodiscard]] Gradients backward(const Problem& problem,
                                   const BackwardInputs& inputs) const override {
    const AttentionSpec& spec = problem.spec;
    const at::ScalarType wide = sum_type(spec.q.type);
    const auto for_each_query_head = [&](const at::Tensor& kv) {
      return kv.new_empty({spec.batch, kv.size(1), spec.heads.count, kv.size(3)}, wide);
    };
    Gradients grads{.q = room_for(problem, spec.q),
                    .k = for_each_query_head(problem.k),
                    .v = for_each_query_head(problem.v)};
    if (inputs.wants_bias_gradient)
      grads.bias = problem.q.new_zeros(spec.options.bias.sizes(), wide);
    if (spec.options.sinks.defined()) grads.sinks = empty_lse(spec);
    for_each_head_set(problem, [&](const HeadSet& heads) { heads.backward(inputs, grads); });
    if (grads.bias.defined()) grads.bias = grads.bias.to(sum_type(spec.options.bias.scalar_type()));
    if (grads.sinks.defined()) grads.sinks = sinks_gradient(spec, grads.sinks);
    const KvGroups groups(spec.heads, spec.k.group_size);
    grads.k = groups.sum(grads.k);
    grads.v = groups.sum(grads.v);
    return grads;
  }
};

}  // namespace

std::shared_ptr<const Backend> tiled_backend() {
  return std::make_shared<TiledBackend>();
}

}  // namespace seqweave::attention
