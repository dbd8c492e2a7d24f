#include "attention/backends/aten/top_k.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <limits>

#include "attention/backends/aten/score_rules.h"
#include "attention/backends/cuda/top_k.h"
#include "attention/backends/kv_groups.h"
#include "attention/spec/selection.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

constexpr int64_t kFirstRank = std::numeric_limits<int64_t>::max();
constexpr int64_t kNoRank = std::numeric_limits<int64_t>::min();

/// How many rows of this many elements each to work on at a time.
int64_t rows_at_a_time(const at::Tensor& like, int64_t elements) {
  const int64_t most = int64_t{1} << (like.is_cpu() ? 21 : 25);
  return std::max<int64_t>(most / std::max<int64_t>(elements, 1), 1);
}

/// Integers in the order of the float32 scores. Among equal scores the earlier block is greater.
at::Tensor ranks_of(const at::Tensor& scores, const at::Tensor& blocks) {
  // Adding zero turns -0 into 0.
  const at::Tensor bits = scores.to(at::kFloat).nan_to_num().add(0).view(at::kInt);
  const at::Tensor ordered = bits.bitwise_xor(bits.bitwise_right_shift(31).bitwise_and(0x7fffffff));
  return blocks.neg().add(ordered.to(at::kLong), int64_t{1} << 32);
}

class Chooser {
 public:
  Chooser(const AttentionSpec& spec, const at::Tensor& key_sums)
      : spec_(spec),
        rule_(spec.options.top_k.value()),
        blocks_(counting(0, key_sums.size(1), key_sums)) {
    const at::Tensor keys = counting(0, spec.keys.length, key_sums);
    block_of_key_ = keys.floor_divide(rule_.key_block);
    const at::Tensor& key_mask = spec.options.key_mask;
    const at::Tensor real =
        key_mask.defined() ? key_mask.to(at::kLong) : keys.new_ones({1, spec.keys.length});
    const at::Tensor counts =
        keys.new_zeros({real.size(0), blocks_.numel()}).index_add(1, block_of_key_, real);
    means_ = key_sums.div(counts.clamp_min(1).unsqueeze(2).unsqueeze(3)).permute({0, 2, 3, 1});
    const auto [starts, ends] = key_spans_in_band(spec);
    const at::Tensor is_empty = ends.le(starts);
    first_rows_ = starts.floor_divide(rule_.query_block).masked_fill(is_empty, 0);
    end_rows_ =
        ends.add(rule_.query_block - 1).floor_divide(rule_.query_block).masked_fill(is_empty, 0);
  }

  /// `queries` are [batch, rows, heads, dim].
  [[nodiscard]] at::Tensor choose(const at::Tensor& queries, TokenRun rows) const {
    const at::Tensor ranks = ranks_of(scores(queries), blocks_)
                                 .masked_fill(unseen(rows), kNoRank)
                                 .masked_fill(own(rows), kFirstRank);
    const auto [best, blocks] = ranks.topk(std::min(rule_.k, blocks_.numel()), 3);
    // Own blocks tie, so their order is not fixed.
    return std::get<0>(blocks.masked_fill(best.eq(kNoRank), -1).sort(3)).to(at::kInt);
  }

 private:
  /// A block of queries need not be divided by its length, which would keep the order.
  [[nodiscard]] at::Tensor scores(const at::Tensor& queries) const {
    const at::Tensor wide = queries.transpose(1, 2).to(at::kDouble);
    const KvGroups groups(spec_.heads, spec_.k.group_size);
    Tensors scores;
    for (const at::Tensor& part : wide.split_with_sizes(groups.sizes(), 1)) {
      // With out=, because selective checkpointing would keep every result of a plain product.
      at::Tensor flat =
          part.new_empty({part.size(0), part.size(1) * part.size(2), blocks_.numel()});
      at::bmm_out(flat, part.flatten(1, 2), means_.select(1, std::ssize(scores)));
      scores.push_back(flat.unflatten(1, {part.size(1), part.size(2)}));
    }
    return at::cat(scores, 1);
  }

  /// [batch or 1, 1, rows, blocks]: where no query of a row sees any key of a block. Each span adds
  /// one at its first row, and takes it away after its last.
  [[nodiscard]] at::Tensor unseen(TokenRun rows) const {
    const auto places = [&](const at::Tensor& bounds) {
      const at::Tensor row = bounds.sub(rows.first).clamp(0, rows.length);
      return block_of_key_.unsqueeze(1).add(row, blocks_.numel()).flatten(1);
    };
    const at::Tensor starts = places(first_rows_);
    const at::Tensor ones = starts.new_ones({}).expand_as(starts);
    const at::Tensor changes =
        starts.new_zeros({starts.size(0), (rows.length + 1) * blocks_.numel()})
            .scatter_add(1, starts, ones)
            .scatter_add(1, places(end_rows_), ones.neg())
            .unflatten(1, {rows.length + 1, blocks_.numel()});
    return changes.narrow(1, 0, rows.length).cumsum(1).eq(0).unsqueeze(1);
  }

  /// [rows, blocks]: where some query of a row stands in a block.
  [[nodiscard]] at::Tensor own(TokenRun rows) const {
    const at::Tensor begins = counting(rows.first, rows.length, blocks_)
                                  .mul(rule_.query_block)
                                  .add(query_offset(spec_))
                                  .unsqueeze(1);
    const at::Tensor block_begins = blocks_.mul(rule_.key_block);
    return begins.lt(block_begins.add(rule_.key_block))
        .logical_and(begins.add(rule_.query_block).gt(block_begins));
  }

  const AttentionSpec& spec_;
  TopK rule_;
  at::Tensor blocks_;  // 0, 1, ...
  at::Tensor block_of_key_;
  at::Tensor means_;                  // [batch, KV heads, dim, blocks]
  at::Tensor first_rows_, end_rows_;  // The keys' spans, in blocks of queries.
};

}  // namespace

at::Tensor block_sums(const AttentionSpec& spec, Side side, const at::Tensor& tensor) {
  const TopK& rule = spec.options.top_k.value();
  const int64_t block = side == Side::kQueries ? rule.query_block : rule.key_block;
  const Extent& extent = spec.tokens(side);
  at::Tensor sums = tensor.new_zeros(
      {tensor.size(0), count_blocks(extent.length, block), tensor.size(2), tensor.size(3)},
      at::kDouble);
  if (add_block_sums_on_gpu(spec, side, tensor, sums)) return sums;
  const at::Tensor tokens =
      side == Side::kKeys ? without_padding(spec, tensor.detach()) : tensor.detach();
  const at::Tensor blocks = counting(extent.positions, tokens).floor_divide(block);
  const int64_t step = rows_at_a_time(tokens, tokens.size(0) * tokens.size(2) * tokens.size(3));
  for (int64_t first = 0; first < tokens.size(1); first += step) {
    add_in_order(sums, 1, blocks.slice(0, first, first + step),
                 tokens.slice(1, first, first + step).to(at::kDouble));
  }
  return sums;
}

at::Tensor best_blocks(const AttentionSpec& spec, const at::Tensor& queries,
                       const std::vector<TokenRun>& rows, const at::Tensor& key_sums) {
  const int64_t blocks = key_sums.size(1);
  const int64_t width = std::clamp<int64_t>(blocks, 1, spec.options.top_k.value().k);
  at::Tensor best =
      queries.new_full({spec.batch, spec.heads.count, queries.size(1), width}, -1, at::kInt);
  if (blocks == 0 || best.numel() == 0) return best;
  if (choose_on_gpu(spec, queries, rows, key_sums, best)) return best;
  const Chooser chooser(spec, key_sums);
  const int64_t step =
      rows_at_a_time(queries, spec.batch * spec.heads.count * std::max(blocks, queries.size(3)));
  int64_t done = 0;
  for (const TokenRun& run : rows) {
    for (int64_t first = 0; first < run.length; first += step) {
      const TokenRun part{.first = run.first + first, .length = std::min(step, run.length - first)};
      best.narrow(2, done, part.length)
          .copy_(chooser.choose(queries.detach().narrow(1, done, part.length), part));
      done += part.length;
    }
  }
  return best;
}

Selection selection_of(const AttentionSpec& spec, const at::Tensor& blocks) {
  const TopK& rule = spec.options.top_k.value();
  Selection selection{blocks, rule.query_block, rule.key_block, rule.query_block == 1};
  if (!selection.sharded && spec.heads.count < spec.num_heads) {
    const int64_t after = spec.num_heads - spec.heads.first - spec.heads.count;
    selection.indices = at::constant_pad_nd(blocks, {0, 0, 0, 0, spec.heads.first, after}, -1);
  }
  return selection;
}

Selection choose_blocks(const AttentionSpec& spec, const at::Tensor& q, const at::Tensor& k) {
  const at::Tensor key_sums = block_sums(spec, Side::kKeys, k);
  if (spec.options.top_k.value().query_block == 1) {
    return selection_of(spec, best_blocks(spec, q, spec.queries.positions, key_sums));
  }
  const at::Tensor query_sums = block_sums(spec, Side::kQueries, q);
  return selection_of(spec, best_blocks(spec, query_sums, {{0, query_sums.size(1)}}, key_sums));
}

}  // namespace seqweave::attention
