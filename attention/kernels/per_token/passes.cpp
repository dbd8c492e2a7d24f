// Cuts a call into chunks, lays out their scratch memory, and runs their stages.
#include <algorithm>
#include <bit>

#include "attention/kernels/per_token/chunk.h"
#include "attention/kernels/sm80/portable.h"
#include "attention/kernels/workspace_cursor.h"

namespace seqweave::kernels::per_token {
namespace {

constexpr int kMaxTeamHeads = 16;
/// A chunk has room for at least this many partial results of 16 bits, or for as many packed ones
/// as take their place. Its queries about fill the L2 cache.
constexpr int kLeastPartials = 1 << 20;
/// With many keys it has this many for each, so that loading a tile of keys still pays.
constexpr int kKeyPartials = 8;
/// Several groups share a chunk only up to so many keys, which bounds their sums of dk and dv.
constexpr int kMaxSharedKeys = 1 << 18;
/// The lists of as many chunks as fit here are made at once.
constexpr int kBatchBytes = 1 << 26;
/// The time that a worker takes to change its keys, in steps.
constexpr int kForwardListCost = 1;
constexpr int kBackwardListCost = 2;

static_assert(kLeastPartials >= kMaxTokenPartials);

/// For each value of a partial result.
int partial_bits(const AttentionParams& params) {
  return params.dtype == DataType::kBfloat16 ? 12 : 16;
}

/// The size of equal pieces of at most `most`.
int even_piece(int count, int most) {
  return ceil_div(count, ceil_div(count, std::max(most, 1)));
}

/// The first chunk, without its memory. No later one is larger.
Chunk first_chunk(const Call& call, bool is_backward, bool fixes_order) {
  const AttentionParams& params = call.params;
  const Heads& heads = params.heads;
  Chunk chunk{};
  // No team may straddle the edge of a group or of the call.
  const unsigned edges = heads.group_size | heads.first | heads.count | kMaxTeamHeads;
  chunk.team_bits = call.selection.heads.group_size == 1 ? 0 : std::countr_zero(edges);
  chunk.head_bits = std::bit_width(static_cast<unsigned>(heads.count - 1));
  const int group_heads = std::min(heads.group_size, heads.count);
  chunk.token_teams = group_heads >> chunk.team_bits;

  // The general variant serves smaller heads too.
  const bool is_plain = params.terms() == Terms::kPlain;
  chunk.dim = std::max(sm80::padded_head_dim(params), is_plain ? 0 : kCommonHeadDim);
  const int key_block = call.selection.key_block;
  const bool is_wide = call.family == Family::kHopper && chunk.dim == kCommonHeadDim && is_plain &&
                       ceil_div(key_block, kNarrowTile) % 2 == 0;
  chunk.tile_keys = is_wide ? kWideTile : kNarrowTile;
  chunk.block_tiles = ceil_div(key_block, chunk.tile_keys);
  chunk.team_choices = call.selection.width * chunk.block_tiles;
  chunk.group_lists = ceil_div(params.mask.sequence_length, key_block) * chunk.block_tiles;
  chunk.workers =
      resident_workers(is_backward, chunk.tile_keys, chunk.dim) * params.multiprocessors;
  chunk.list_cost = is_backward ? kBackwardListCost : kForwardListCost;

  const int tokens = params.mask.queries.count;
  const int partials =
      std::max(kLeastPartials * 16 / partial_bits(params),
               std::min(params.mask.keys.count, (1 << kChoiceBits) / kKeyPartials) * kKeyPartials);
  const int fitting = partials / (group_heads * chunk.team_choices);
  int most_tokens = std::min(fitting, 1 << (kQueryBits - chunk.head_bits));
  if (fixes_order) most_tokens = std::min(most_tokens, kMaxOrderedTeams / chunk.token_teams);
  chunk.tokens = {0, even_piece(tokens, most_tokens)};
  const int most_groups = std::min(fitting / tokens, kMaxSharedKeys / params.mask.sequence_length);
  chunk.groups = {0, even_piece(num_groups(params), most_groups)};
  return chunk;
}

/// Gives a chunk the memory of its lists, but for the counts.
void place_lists(Chunk& chunk, bool fixes_order, WorkspaceCursor& workspace) {
  const int choices = chunk.num_choices();
  const int64_t steps = choices / chunk.step_entries() + std::min(chunk.num_lists(), choices);
  chunk.lists = workspace.take<List>(chunk.num_lists());
  chunk.turns = workspace.take<int>(chunk.workers);
  chunk.first_steps = workspace.take<int>(chunk.workers + 1);
  chunk.choices = workspace.take<Choice>(choices);
  chunk.steps = workspace.take<Step>(steps);
  chunk.entries = workspace.take<Entry>(steps * chunk.step_entries());
  if (fixes_order) chunk.unordered = workspace.take<Entry>(steps * chunk.step_entries());
}

void place_partials(const AttentionParams& params, Chunk& chunk, bool is_backward,
                    WorkspaceCursor& workspace) {
  const int64_t rows = chunk.num_choices() << chunk.team_bits;
  const int bits = partial_bits(params);
  chunk.partials = workspace.take<uint4>(rows * chunk.dim * bits / (8 * int64_t{sizeof(uint4)}));
  chunk.exponents = workspace.take<uint8_t>(bits < 16 ? rows * chunk.panels() : 0);
  chunk.softmaxes = workspace.take<PartialSoftmax>(is_backward ? 0 : rows);
}

/// The memory of a pass. What must start as zeros comes first.
struct Scratch {
  Chunks chunks{};
  size_t zeroed_bytes;
  size_t bytes;
  float* key_sums = nullptr;
  float* value_sums = nullptr;
  float* continuations = nullptr;
  RowStatistics* statistics = nullptr;

  /// `grads` is null in forward.
  Scratch(const Call& call, const GradientParams* grads, void* memory) {
    const AttentionParams& params = call.params;
    const bool is_backward = grads != nullptr;
    // An output or a dq does not depend on the other rows of its step.
    const bool fixes_order = is_backward && params.deterministic;
    Chunk& chunk = chunks.first = first_chunk(call, is_backward, fixes_order);
    WorkspaceCursor of_one(nullptr);
    place_lists(chunk, fixes_order, of_one);
    chunks.list_bytes = static_cast<int64_t>(of_one.bytes());
    const int64_t counts = int64_t{chunk.num_lists()} * kCountStride;
    const size_t fitting = kBatchBytes / (of_one.bytes() + counts * sizeof(int));
    chunks.batch = even_piece(chunks.count(params), static_cast<int>(fitting));

    WorkspaceCursor workspace(memory);
    chunk.counts = workspace.take<int>(chunks.batch * counts);
    if (is_backward) {
      const int64_t keys = int64_t{chunk.groups.size()} * params.mask.keys.count;
      if (grads->grad_k.sums == nullptr) key_sums = workspace.take<float>(keys * params.k.width);
      if (grads->grad_v.sums == nullptr) value_sums = workspace.take<float>(keys * params.v.width);
    }
    if (fixes_order) {
      continuations =
          workspace.take<float>(int64_t{chunk.workers} * 2 * chunk.tile_keys * chunk.dim);
    }
    zeroed_bytes = workspace.bytes();

    place_lists(chunk, fixes_order, workspace);
    workspace.take<char>((chunks.batch - 1) * chunks.list_bytes);
    const size_t before = workspace.bytes();
    place_partials(params, chunk, is_backward, workspace);
    if (call.family == Family::kHopper && chunks.batch > 1) {
      chunks.alternating_bytes = static_cast<int64_t>(workspace.bytes() - before);
      workspace.take<char>(chunks.alternating_bytes);
    }
    if (is_backward) statistics = workspace.take<RowStatistics>(params.first_row(params.batch, 0));
    bytes = workspace.bytes();
  }
};

/// Calls `run(chunk, starts_early)` once a chunk's lists are made, and later `merge(chunk,
/// starts_early)`.
template <class Run, class Merge>
cudaError_t for_each_chunk(const Call& call, const Chunks& chunks, cudaStream_t stream, Run run,
                           Merge merge) {
  const int count = chunks.count(call.params);
  const bool overlaps = chunks.alternating_bytes != 0;
  for (int first = 0; first < count; first += chunks.batch) {
    const int end = std::min(first + chunks.batch, count);
    SEQWEAVE_TRY(make_lists(call, chunks, {first, end}, stream));
    for (int n = first; n < end; ++n) {
      const Chunk chunk = chunks.nth(call.params, n);
      SEQWEAVE_TRY(run(chunk, overlaps && n > first + 1));
      if (overlaps && n > first) SEQWEAVE_TRY(merge(chunks.nth(call.params, n - 1), true));
      if (!overlaps || n + 1 == end) SEQWEAVE_TRY(merge(chunk, false));
    }
  }
  return cudaSuccess;
}

cudaError_t run_steps(const Call& call, const Chunk& chunk, const Backward* backward,
                      bool starts_early, cudaStream_t stream) {
  const auto run = call.family == Family::kHopper ? hopper_steps : portable_steps;
  return run(call.params, chunk, backward, starts_early, stream);
}

/// Where the steps add to a gradient: in its own sums, or in dense ones for the chunk's groups.
TensorView sums_for(const AttentionParams& params, const Chunk& chunk, const TensorView& gradient,
                    float* dense) {
  if (gradient.sums != nullptr) return gradient;
  const int64_t group_stride = int64_t{params.mask.keys.count} * gradient.width;
  return {.data = nullptr,
          .sample_stride = group_stride * params.heads.count_on(Side::kKeys),
          .head_stride = group_stride,
          .token_stride = gradient.width,
          .width = gradient.width,
          .sums = dense - chunk.groups.begin * group_stride};
}

}  // namespace

size_t forward_workspace_bytes(const Call& call) {
  return Scratch(call, nullptr, nullptr).bytes;
}

size_t backward_workspace_bytes(const Call& call, const GradientParams& grads) {
  return Scratch(call, &grads, nullptr).bytes;
}

cudaError_t forward(const Call& call, void* workspace, cudaStream_t stream) {
  const Scratch scratch(call, nullptr, workspace);
  SEQWEAVE_TRY(cudaMemsetAsync(workspace, 0, scratch.zeroed_bytes, stream));
  const auto run = [&](const Chunk& chunk, bool starts_early) {
    return run_steps(call, chunk, nullptr, starts_early, stream);
  };
  const auto merge = [&](const Chunk& chunk, bool starts_early) {
    return merge_output(call.params, chunk, starts_early, stream);
  };
  return for_each_chunk(call, scratch.chunks, stream, run, merge);
}

cudaError_t backward(const Call& call, const GradientParams& grads, void* workspace,
                     cudaStream_t stream) {
  const AttentionParams& params = call.params;
  const Scratch scratch(call, &grads, workspace);
  SEQWEAVE_TRY(cudaMemsetAsync(workspace, 0, scratch.zeroed_bytes, stream));
  SEQWEAVE_TRY(sm80::row_statistics(params, grads, scratch.statistics, stream));
  const auto run = [&](const Chunk& chunk, bool starts_early) {
    const Backward backward{.grad_out = grads.grad_out,
                            .statistics = scratch.statistics,
                            .grad_k = sums_for(params, chunk, grads.grad_k, scratch.key_sums),
                            .grad_v = sums_for(params, chunk, grads.grad_v, scratch.value_sums),
                            .continuations = scratch.continuations};
    SEQWEAVE_TRY(run_steps(call, chunk, &backward, starts_early, stream));
    if (params.deterministic) SEQWEAVE_TRY(add_continuations(params, chunk, backward, stream));
    if (chunk.tokens.end < params.mask.queries.count) return cudaSuccess;
    const auto round = [&](float* sums, const TensorView& gradient) {
      return gradient.sums != nullptr ? cudaSuccess
                                      : round_sums(params, chunk, sums, gradient, stream);
    };
    SEQWEAVE_TRY(round(scratch.key_sums, grads.grad_k));
    return round(scratch.value_sums, grads.grad_v);
  };
  const auto merge = [&](const Chunk& chunk, bool starts_early) {
    return merge_query_gradient(params, chunk, grads.grad_q, starts_early, stream);
  };
  return for_each_chunk(call, scratch.chunks, stream, run, merge);
}

}  // namespace seqweave::kernels::per_token
