// A call is worked off in chunks, which bounds its scratch memory. This is what the kernels of one
// chunk tell each other.
#pragma once

#include "attention/kernels/per_token/per_token.h"
#include "attention/kernels/status.h"

namespace seqweave::kernels::per_token {

/// The queries in one matrix product.
constexpr int kStepRows = 64;
/// The most teams of a chunk that may share a KV head, if their lists are put in a fixed order.
constexpr int kMaxOrderedTeams = 1 << 16;
constexpr int kChoiceBits = 24;
constexpr int kKeyBits = 7;
constexpr int kQueryBits = 32 - kKeyBits;
/// Partial results are written in panels of so many columns.
constexpr int kPartialColumns = 64;
constexpr int kNoList = -1;
/// Each list's count has a cache line, because the atomics on one line take turns.
constexpr int kCountStride = 32;

/// A token's neighbouring query heads that have one KV head and one choice. They travel together.
struct Team {
  int sample;
  int kv_head;
  int token;
  int first_head;
  bool exists;  ///< Not where the call has only a part of the KV head's group.
};

/// One tile of keys that a team has chosen. It has a place for each head's partial result.
struct Choice {
  int list;  ///< kNoList for a repeat, and if the team sees no key of it.
  int rank;  ///< In the list.
};

/// A choice, as the list of its keys has it. Each word has in its low bits an end of the keys in
/// the tile that band and document allow.
struct alignas(8) Entry {
  uint32_t choice_and_first_key;
  /// The query is the team's first head in the low `head_bits`, and its token within the chunk.
  uint32_t query_and_last_key;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int choice() const {
    return static_cast<int>(choice_and_first_key >> kKeyBits);
  }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int query() const {
    return static_cast<int>(query_and_last_key >> kKeyBits);
  }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int first_key() const {
    return static_cast<int>(choice_and_first_key % kWideTile);
  }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int last_key() const {
    return static_cast<int>(query_and_last_key % kWideTile);
  }
};

static_assert(kWideTile == 1 << kKeyBits);

/// The teams that chose a tile of keys of one sample and KV head. It starts a new step.
struct List {
  int first_step;
  int length;
};

/// As many entries of a list as give kStepRows rows.
struct alignas(16) Step {
  int sample;
  int kv_head;
  int first_position;  ///< Of the keys.
  uint8_t keys;
  uint8_t rows;
  bool begins_list;
  bool ends_list;
};

/// Of a query over one tile of keys.
struct alignas(8) PartialSoftmax {
  float max;  ///< In base 2, and finite.
  float sum;
};

struct Chunk {
  Interval groups;  ///< Pairs of a sample and a KV head.
  Interval tokens;  ///< Of q.
  int team_bits;    ///< The base-2 logarithm of a team's heads.
  int head_bits;    ///< That the number of any head fits.
  int token_teams;  ///< Teams for each token of a group.
  int tile_keys;
  int block_tiles;  ///< Tiles of keys for each key block.
  int team_choices;
  int group_lists;
  int dim;        ///< That the kernels are compiled for, and the width of a partial result.
  int workers;    ///< Thread blocks that divide the steps.
  int list_cost;  ///< What a list costs beside its steps.

  int* counts;       ///< For each list. Zero between batches.
  List* lists;       ///< By group, then by position.
  int* turns;        ///< For each worker, the step that it takes first. `Walk` says why.
  int* first_steps;  ///< [workers + 1]
  Choice* choices;   ///< [team_choices, teams()]
  Step* steps;
  Entry* entries;      ///< [steps, step_entries()]
  Entry* unordered;    ///< The same, if the entries are to be put in a fixed order. Else null.
  uint4* partials;     ///< [choices, panels(), a team's heads], as `Partials` lays them out.
  uint8_t* exponents;  ///< [choices, a team's heads, panels()]. Only for bfloat16.
  PartialSoftmax* softmaxes;  ///< [choices, a team's heads]. Only in forward.

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int group_teams() const { return tokens.size() * token_teams; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int teams() const { return groups.size() * group_teams(); }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int num_choices() const { return teams() * team_choices; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int num_lists() const { return groups.size() * group_lists; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int& count(int list) const {
    return counts[int64_t{list} * kCountStride];
  }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int panels() const { return dim / kPartialColumns; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int step_entries() const { return kStepRows >> team_bits; }
  [[nodiscard]] SEQWEAVE_HOST_DEVICE int head_in_team(int row) const {
    return row & ((1 << team_bits) - 1);
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE Team team(const Heads& heads, int number) const {
    const int kv_heads = heads.count_on(Side::kKeys);
    const int group = groups.begin + number / group_teams();
    const Interval served = heads.query_heads(Side::kKeys, group % kv_heads);
    const int first_head = served.begin + (number % token_teams << team_bits);
    return {group / kv_heads, group % kv_heads, tokens.begin + number % group_teams() / token_teams,
            first_head, first_head < served.end};
  }

  /// All take equally long, wherever lists end, so a popular block is no slower than any other.
  [[nodiscard]] SEQWEAVE_HOST_DEVICE Interval steps_of(int worker) const {
    return {first_steps[worker], first_steps[worker + 1]};
  }
};

/// The workers that fit on a multiprocessor.
SEQWEAVE_HOST_DEVICE constexpr int resident_workers(bool is_backward, int tile_keys, int dim) {
  if (dim > kCommonHeadDim) return 1;
  return (is_backward ? 2 : 3) - (tile_keys == kWideTile ? 1 : 0);
}

SEQWEAVE_HOST_DEVICE int num_groups(const AttentionParams& params) {
  return params.batch * params.heads.count_on(Side::kKeys);
}

/// All chunks of a call, by groups and then by tokens.
struct Chunks {
  Chunk first;
  int batch;           ///< How many have lists at a time.
  int64_t list_bytes;  ///< From the lists of one to those of the next.
  /// If it is not zero, the chunks take turns with two rooms of this size for partial results, and
  /// a merge runs beside the next chunk's steps.
  int64_t alternating_bytes;

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int of_group(const AttentionParams& params) const {
    return ceil_div(params.mask.queries.count, first.tokens.end);
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE int count(const AttentionParams& params) const {
    return ceil_div(num_groups(params), first.groups.end) * of_group(params);
  }

  [[nodiscard]] SEQWEAVE_HOST_DEVICE Chunk nth(const AttentionParams& params, int n) const {
    const auto piece = [](int number, int size, int all) {
      return Interval{number * size, lesser((number + 1) * size, all)};
    };
    const auto advance = [](int64_t bytes, auto*&... arrays) {
      const auto move = [&]<class Value>(Value*& array) {
        array = reinterpret_cast<Value*>(reinterpret_cast<char*>(array) + bytes);
      };
      (move(arrays), ...);
    };
    Chunk chunk = first;
    chunk.groups = piece(n / of_group(params), first.groups.end, num_groups(params));
    chunk.tokens = piece(n % of_group(params), first.tokens.end, params.mask.queries.count);
    chunk.counts += int64_t{n % batch} * first.num_lists() * kCountStride;
    advance(n % batch * list_bytes, chunk.lists, chunk.turns, chunk.first_steps, chunk.choices,
            chunk.steps, chunk.entries);
    if (chunk.unordered != nullptr) advance(n % batch * list_bytes, chunk.unordered);
    advance(n % 2 * alternating_bytes, chunk.partials, chunk.exponents, chunk.softmaxes);
    return chunk;
  }
};

/// What the kernels of backward need beside the chunk.
struct Backward {
  TensorView grad_out;
  const RowStatistics* statistics;
  TensorView grad_k, grad_v;  ///< Float32 sums.
  /// [workers, 2, tile_keys, dim], zero between chunks: dk and dv of a worker that starts inside a
  /// list. Null unless the order of the additions is fixed.
  float* continuations;
};

SEQWEAVE_HOST_DEVICE int position_of(const Tokens& tokens, int token) {
  int run = tokens.num_runs - 1;
  while (token < tokens.first_token[run]) --run;
  return tokens.positions[run].begin + token - tokens.first_token[run];
}

/// The token at a position, or -1 if none of the runs holds it.
SEQWEAVE_HOST_DEVICE int token_at(const Tokens& tokens, int position) {
  for (int run = 0; run < tokens.num_runs; ++run) {
    const Interval held = tokens.positions[run];
    if (held.contains(position)) return tokens.first_token[run] + position - held.begin;
  }
  return -1;
}

// The stages of a chunk, in their order. `backward` is null in forward. With `starts_early`, which
// needs sm_90, a merge does not wait for the steps just before it, and steps load their first tiles
// while the merge before them is ending.
cudaError_t make_lists(const Call& call, const Chunks& chunks, Interval batch, cudaStream_t stream);
cudaError_t portable_steps(const AttentionParams& params, const Chunk& chunk,
                           const Backward* backward, bool starts_early, cudaStream_t stream);
cudaError_t hopper_steps(const AttentionParams& params, const Chunk& chunk,
                         const Backward* backward, bool starts_early, cudaStream_t stream);
cudaError_t merge_output(const AttentionParams& params, const Chunk& chunk, bool starts_early,
                         cudaStream_t stream);
cudaError_t merge_query_gradient(const AttentionParams& params, const Chunk& chunk,
                                 const TensorView& grad_q, bool starts_early, cudaStream_t stream);
cudaError_t add_continuations(const AttentionParams& params, const Chunk& chunk,
                              const Backward& backward, cudaStream_t stream);
/// Rounds the dense sums of the chunk's groups into a gradient, and leaves them zero.
cudaError_t round_sums(const AttentionParams& params, const Chunk& chunk, float* sums,
                       const TensorView& gradient, cudaStream_t stream);

}  // namespace seqweave::kernels::per_token
