#include "attention/spec/resolve.h"

#include <ATen/Context.h>

#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>

#include "attention/layout/layout_state.h"
#include "attention/layout/modes.h"
#include "attention/spec/options.h"
#include "attention/spec/selection.h"
#include "support/check.h"
#include "support/lru_cache.h"

namespace seqweave::attention {
namespace {

struct LayoutKey {
  SparsityConfig config;
  int64_t num_heads;
  int64_t length;
  int64_t model_parallel_size;

  bool operator==(const LayoutKey&) const = default;

  struct Hasher {
    size_t operator()(const LayoutKey& key) const {
      return Hash(layout::hash_of(key.config), key.num_heads, key.length).value();
    }
  };
};

BlockLayout cached_layout(const LayoutKey& key) {
  static LruCache<LayoutKey, BlockLayout, LayoutKey::Hasher> cache(
      16, size_t{512} << 20,
      [](const BlockLayout& layout) { return layout.state().words.nbytes(); });
  return cache.get(key, [&] {
    return BlockLayout::from_config(key.config, key.num_heads, key.length, key.model_parallel_size);
  });
}

/// These masks pair queries and keys of one sequence, and have no meaning for two.
void check_has_one_sequence(const AttentionSpec& spec) {
  if (spec.queries.length == spec.keys.length) return;
  const auto refuse = [&](bool is_set, std::string_view mask) {
    require(!is_set, "{} needs as many queries as keys, but there are {} queries and {} keys", mask,
            spec.queries.length, spec.keys.length);
  };
  refuse(spec.options.document_ids.defined(), "document_ids");
  refuse(spec.options.layout || spec.options.sparsity, "a block layout");
}

void resolve_window(AttentionOptions& options) {
  require(!options.window || !options.window_sides, "give either window or window_sides, not both");
  if (options.window_sides == WindowSides{}) options.window_sides.reset();
}

/// Gives the spec the layout of its pattern, or checks the one that it has.
void resolve_layout(AttentionSpec& spec, int64_t model_parallel_size) {
  AttentionOptions& options = spec.options;
  if (options.sparsity) {
    require(!options.layout, "give either layout or sparsity, not both");
    options.layout =
        cached_layout({*options.sparsity, spec.num_heads, spec.keys.length, model_parallel_size});
    options.sparsity.reset();
  }
  if (!options.layout) return;
  const layout::TableShape shape = options.layout->state().table().shape();
  require(shape.num_heads == spec.num_heads,
          "the layout has {} heads, but the model has {}; a layout covers all of the model's "
          "heads, also under model parallelism",
          shape.num_heads, spec.num_heads);
  require(shape.sequence_length == spec.keys.length,
          "the layout is for {} tokens, but the whole sequence has {}", shape.sequence_length,
          spec.keys.length);
  options.causal = options.causal.value_or(shape.unidirectional);
}

void check_tensors(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  const auto check = [&](bool holds, std::string_view rule) {
    require(holds, "{}, but q is {}, k is {} and v is {}", rule, q, k, v);
  };
  const auto is_heads = [](const at::Tensor& x) { return x.defined() && x.dim() == 4; };
  check(is_heads(q) && is_heads(k) && is_heads(v),
        "q, k and v must have four dimensions, for batch, tokens, heads and head dim");
  const at::ScalarType type = q.scalar_type();
  check(sum_type(type) == at::kFloat || type == at::kDouble,
        "the type must be float64, float32, bfloat16 or float16");
  check(k.scalar_type() == type && v.scalar_type() == type, "q, k and v must have one type");
  check(k.device() == q.device() && v.device() == q.device(), "q, k and v must be on one device");
  const at::IntArrayRef of_q = q.sizes();
  const at::IntArrayRef of_k = k.sizes();
  const at::IntArrayRef of_v = v.sizes();
  check(of_k.slice(0, 3) == of_v.slice(0, 3),
        "k and v must have the same batch size, tokens and heads");
  check(of_k[0] == of_q[0] && of_k[3] == of_q[3],
        "q and k must have the same batch size and head dim");
  check(of_q[2] > 0 && of_k[2] > 0 && of_q[3] > 0 && of_v[3] > 0,
        "heads and head dim must be at least 1");
}

Extent checked_extent(std::string_view name, const std::vector<TokenRun>& runs, int64_t tokens,
                      int64_t length) {
  require(runs.size() <= kernels::kMaxRuns, "the {} positions form {} runs; at most {} may", name,
          runs.size(), kernels::kMaxRuns);
  int64_t end = 0;
  int64_t total = 0;
  for (const TokenRun& run : runs) {
    require(run.first >= end && run.length >= 0 && run.length <= length - run.first,
            "the {} positions must rise and lie within {} tokens, but a run of {} starts at {}",
            name, length, run.length, run.first);
    end = run.first + run.length;
    total += run.length;
  }
  require(total == tokens, "the placement has {} {} positions for {} tokens", total, name, tokens);
  return {.length = length, .positions = runs};
}

}  // namespace

AttentionSpec describe(const Tensors& qkv) {
  check_tensors(qkv[0], qkv[1], qkv[2]);
  const at::IntArrayRef q = qkv[0].sizes();
  const at::IntArrayRef k = qkv[1].sizes();
  const at::IntArrayRef v = qkv[2].sizes();
  const at::ScalarType type = qkv[0].scalar_type();
  const auto all_of = [](int64_t tokens) { return Extent{tokens, {{0, tokens}}}; };
  const int64_t group_size = std::max<int64_t>(q[2] / k[2], 1);
  return {.device = qkv[0].device(),
          .batch = q[0],
          .num_heads = q[2],
          .heads = {0, q[2]},
          .queries = all_of(q[1]),
          .keys = all_of(k[1]),
          .q = {Side::kQueries, 1, q[3], type},
          .k = {Side::kKeys, group_size, k[3], type},
          .v = {Side::kKeys, group_size, v[3], type},
          .out = {Side::kQueries, 1, v[3], type}};
}

AttentionSpec describe_whole(const Tensors& qkv) {
  AttentionSpec spec = describe(qkv);
  require(spec.num_heads % qkv[1].size(2) == 0, "{} KV heads do not divide {} query heads",
          qkv[1].size(2), spec.num_heads);
  return spec;
}

AttentionSpec describe_part(const Tensors& qkv, const Placement& placement) {
  AttentionSpec spec = describe(qkv);
  const int64_t heads = spec.heads.count;
  const int64_t kv_heads = qkv[1].size(2);
  require(placement.first_head >= 0 && placement.num_heads >= heads &&
              placement.first_head <= placement.num_heads - heads,
          "{} heads from head {} on do not lie within the model's {}", heads, placement.first_head,
          placement.num_heads);
  require(placement.group_size >= 1 && placement.group_size <= placement.num_heads,
          "the placement's group_size must be from 1 to {}, got {}", placement.num_heads,
          placement.group_size);
  require(placement.kv_head(heads - 1) + 1 == kv_heads,
          "{} query heads from head {} on, in groups of {}, use {} KV heads, but k has {}", heads,
          placement.first_head, placement.group_size, placement.kv_head(heads - 1) + 1, kv_heads);
  require(placement.first_sample >= 0 &&
              placement.first_sample <= std::numeric_limits<int32_t>::max() - spec.batch,
          "the placement's first_sample is out of range: {}", placement.first_sample);
  spec.first_sample = placement.first_sample;
  spec.num_heads = placement.num_heads;
  spec.heads.first = placement.first_head;
  spec.k.group_size = spec.v.group_size = placement.kv_heads_repeated ? 1 : placement.group_size;
  const int64_t length = placement.sequence_length;
  spec.queries = checked_extent("query", placement.query_positions, spec.queries.length,
                                placement.query_length.value_or(length));
  spec.keys = checked_extent("key", placement.key_positions, spec.keys.length, length);
  return spec;
}

Placement placement_of(const AttentionSpec& spec) {
  return {.num_heads = spec.num_heads,
          .first_head = spec.heads.first,
          .group_size = spec.k.group_size,
          .first_sample = spec.first_sample,
          .sequence_length = spec.keys.length,
          .query_positions = spec.queries.positions,
          .key_positions = spec.keys.positions,
          .query_length = spec.queries.length != spec.keys.length
                              ? std::optional(spec.queries.length)
                              : std::nullopt};
}

AttentionSpec resolve(AttentionSpec spec, AttentionOptions options, int64_t model_parallel_size) {
  require(spec.num_heads <= layout::kMaxHeads, "{} heads are more than the limit of {}",
          spec.num_heads, layout::kMaxHeads);
  for (const int64_t length : {spec.queries.length, spec.keys.length}) {
    require(length >= 0 && length <= kernels::kMaxSequenceLength,
            "the sequence length must be from 0 to {}, got {}", kernels::kMaxSequenceLength,
            length);
  }
  spec.options = std::move(options);
  check_has_one_sequence(spec);
  check_options(spec);
  resolve_layout(spec, model_parallel_size);
  resolve_window(spec.options);
  AttentionOptions unset = neutral_options(spec.q.width);
  unset.deterministic = at::globalContext().deterministicAlgorithms();
  spec.options = merge(std::move(spec.options), unset);
  if (spec.options.top_k) check_can_choose(spec);
  return spec;
}

bool needs_seed(const AttentionOptions& options) {
  return options.dropout.value_or(0) > 0 && !options.dropout_seed.defined();
}

at::Tensor draw_seed(const at::Tensor& like) {
  return like.new_empty({1}, at::kLong).random_();
}

}  // namespace seqweave::attention
