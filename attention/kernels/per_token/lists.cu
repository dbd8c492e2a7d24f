// Turns the queries' lists of key blocks into the keys' lists of queries, by a counting sort.
#include "attention/kernels/common/launch.cuh"
#include "attention/kernels/per_token/chunk.h"

namespace seqweave::kernels::per_token {
namespace {

constexpr int kThreads = 256;
constexpr int kScanThreads = kLanes * kLanes;

/// The positions of a group's n-th tile of keys.
__device__ Interval tile_positions(const Call& call, const Chunk& chunk, int n) {
  const int block = n / chunk.block_tiles * call.selection.key_block;
  const int first = block + n % chunk.block_tiles * chunk.tile_keys;
  return {first, lesser(first + chunk.tile_keys, block + call.selection.key_block)};
}

__device__ Interval allowed_keys(const Mask& mask, const Team& team, Interval tile) {
  return mask.reach(Side::kQueries, team.sample, position_of(mask.queries, team.token))
      .intersect(tile);
}

/// The team's n-th key block, or -1 if that is a repeat or lies outside the keys.
__device__ int chosen_block(const Call& call, const Team& team, int n, int blocks) {
  const BlockSelection& selection = call.selection;
  const int row =
      call.rows_are_tokens ? team.token : position_of(call.params.mask.queries, team.token);
  const int64_t first = team.sample * selection.strides[0] +
                        selection.heads.kv_head(team.first_head) * selection.strides[1] +
                        row * selection.strides[2];
  const auto index = [&](int column) -> int64_t {
    const int64_t at = first + column * selection.strides[3];
    return selection.is_int64 ? static_cast<const int64_t*>(selection.indices)[at]
                              : static_cast<const int32_t*>(selection.indices)[at];
  };
  const int64_t block = index(n);
  if (block < 0 || block >= blocks) return -1;
  bool repeats = false;
  for (int earlier = 0; earlier < n; ++earlier) repeats |= index(earlier) == block;
  return repeats ? -1 : static_cast<int>(block);
}

__device__ int list_of(const Call& call, const Chunk& chunk, int choice) {
  const Mask& mask = call.params.mask;
  const int number = choice % chunk.teams();
  const int n = choice / chunk.teams();
  const Team team = chunk.team(call.params.heads, number);
  if (!team.exists) return kNoList;
  const int block =
      chosen_block(call, team, n / chunk.block_tiles, chunk.group_lists / chunk.block_tiles);
  if (block < 0) return kNoList;
  const int tile = block * chunk.block_tiles + n % chunk.block_tiles;
  const Interval allowed = allowed_keys(mask, team, tile_positions(call, chunk, tile));
  for (int run = 0; run < mask.keys.num_runs; ++run) {
    if (mask.keys.positions[run].intersect(allowed).size() > 0) {
      return number / chunk.group_teams() * chunk.group_lists + tile;
    }
  }
  return kNoList;
}

/// A warp has the same choice of neighbouring teams. Early warps have early teams in all chunks of
/// the batch, which leaves each list roughly in the order of its tokens.
__device__ int own_choice(const Chunk& chunk, Interval batch) {
  const int number = blockIdx.x / batch.size() * (kThreads / kLanes) + warp();
  const int team = number / chunk.team_choices * kLanes + lane();
  return team < chunk.teams() ? number % chunk.team_choices * chunk.teams() + team
                              : chunk.num_choices();
}

__global__ __launch_bounds__(kThreads) void count_kernel(const __grid_constant__ Call call,
                                                         const __grid_constant__ Chunks chunks,
                                                         const Interval batch) {
  const Chunk chunk = chunks.nth(call.params, batch.begin + blockIdx.x % batch.size());
  const int choice = own_choice(chunk, batch);
  const int list = choice < chunk.num_choices() ? list_of(call, chunk, choice) : kNoList;
  // A warp has neighbouring teams. Those that choose alike share an atomic, and stay together.
  const uint32_t alike = __match_any_sync(ptx::kAllLanes, list);
  const int leader = __ffs(alike) - 1;
  int rank = 0;
  if (list != kNoList && lane() == leader) rank = atomicAdd(&chunk.count(list), __popc(alike));
  rank = __shfl_sync(ptx::kAllLanes, rank, leader) + __popc(alike & ((1U << lane()) - 1));
  if (choice < chunk.num_choices()) chunk.choices[choice] = {list, rank};
}

/// Calls `visit(n, sum of the earlier terms)` for each n below `count`, and returns the whole sum.
/// All threads of the block must call it.
template <class Term, class Visit>
__device__ int scan(int count, Term term, Visit visit) {
  __shared__ int warp_sums[kLanes];
  int total = 0;
  for (int first = 0; first < count; first += blockDim.x) {
    const int n = first + threadIdx.x;
    const int own = n < count ? term(n) : 0;
    int sum = own;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int before = __shfl_up_sync(ptx::kAllLanes, sum, distance);
      if (lane() >= distance) sum += before;
    }
    if (lane() == kLanes - 1) warp_sums[warp()] = sum;
    __syncthreads();
    const int of_warp = lane() < blockDim.x / kLanes ? warp_sums[lane()] : 0;
    sum += __reduce_add_sync(ptx::kAllLanes, lane() < warp() ? of_warp : 0);
    if (n < count) visit(n, total + sum - own);
    total += __reduce_add_sync(ptx::kAllLanes, of_warp);
    __syncthreads();
  }
  return total;
}

/// Gives each list its steps, and each worker an equal share of the cost.
__global__ __launch_bounds__(kScanThreads) void place_kernel(const __grid_constant__ Call call,
                                                             const __grid_constant__ Chunks chunks,
                                                             const Interval batch) {
  const Chunk chunk = chunks.nth(call.params, batch.begin + blockIdx.x % batch.size());
  const auto steps_of = [&](int n) { return ceil_div(chunk.count(n), chunk.step_entries()); };
  const auto cost_of = [&](int n) {
    return chunk.count(n) == 0 ? 0 : chunk.list_cost + steps_of(n);
  };
  const int steps = scan(chunk.num_lists(), steps_of, [&](int n, int first_step) {
    chunk.lists[n] = {first_step, chunk.count(n)};
  });
  for (int worker = threadIdx.x; worker <= chunk.workers; worker += kScanThreads) {
    chunk.first_steps[worker] = steps;
  }
  const int share =
      greater(ceil_div(scan(chunk.num_lists(), cost_of, [](int, int) {}), chunk.workers), 1);
  scan(chunk.num_lists(), cost_of, [&](int n, int before) {
    const int after = before + cost_of(n);
    for (int worker = ceil_div(before, share); worker * share < after; ++worker) {
      const int offset = greater(worker * share - before - chunk.list_cost, 0);
      chunk.first_steps[worker] = chunk.lists[n].first_step + offset;
      chunk.turns[worker] = chunk.lists[n].first_step + (offset == 0 ? 0 : steps_of(n));
    }
    chunk.count(n) = 0;
  });
}

__global__ __launch_bounds__(kThreads) void fill_kernel(const __grid_constant__ Call call,
                                                        const __grid_constant__ Chunks chunks,
                                                        const Interval batch) {
  const Chunk chunk = chunks.nth(call.params, batch.begin + blockIdx.x % batch.size());
  const int number = own_choice(chunk, batch);
  if (number >= chunk.num_choices()) return;
  const Choice choice = chunk.choices[number];
  if (choice.list == kNoList) return;
  const List list = chunk.lists[choice.list];
  const Team team = chunk.team(call.params.heads, number % chunk.teams());
  const Interval tile = tile_positions(call, chunk, choice.list % chunk.group_lists);
  const Interval allowed = allowed_keys(call.params.mask, team, tile);
  const uint32_t query = (team.token - chunk.tokens.begin) << chunk.head_bits | team.first_head;
  const Entry entry{static_cast<uint32_t>(number << kKeyBits | (allowed.begin - tile.begin)),
                    query << kKeyBits | (allowed.end - 1 - tile.begin)};
  const int each = chunk.step_entries();
  Entry* entries = chunk.unordered != nullptr ? chunk.unordered : chunk.entries;
  entries[list.first_step * each + choice.rank] = entry;
  if (choice.rank % each != 0) return;
  const int rest = list.length - choice.rank;
  chunk.steps[list.first_step + choice.rank / each] = {
      .sample = team.sample,
      .kv_head = team.kv_head,
      .first_position = tile.begin,
      .keys = static_cast<uint8_t>(tile.size()),
      .rows = static_cast<uint8_t>(lesser(rest, each) << chunk.team_bits),
      .begins_list = choice.rank == 0,
      .ends_list = rest <= each};
}

/// Sorts a list by team. No team is in it twice, so a bit for each gives the ranks.
__global__ __launch_bounds__(kThreads) void order_kernel(const __grid_constant__ Call call,
                                                         const __grid_constant__ Chunks chunks,
                                                         const Interval batch) {
  const Chunk chunk = chunks.nth(call.params, batch.begin + blockIdx.x % batch.size());
  __shared__ uint32_t present[kMaxOrderedTeams / 32];
  __shared__ int before[kMaxOrderedTeams / 32];
  const int number = blockIdx.x / batch.size();
  if (number >= chunk.num_lists()) return;
  const List list = chunk.lists[number];
  if (list.length == 0) return;
  const int first = list.first_step * chunk.step_entries();
  const auto for_each_entry = [&](auto visit) {
    for (int n = threadIdx.x; n < list.length; n += kThreads) {
      const Entry entry = chunk.unordered[first + n];
      const int team = entry.choice() % chunk.group_teams();
      visit(entry, team / 32, 1U << team % 32);
    }
  };
  const int words = ceil_div(chunk.group_teams(), 32);
  for (int word = threadIdx.x; word < words; word += kThreads) present[word] = 0;
  __syncthreads();
  for_each_entry([&](Entry, int word, uint32_t bit) { atomicOr(present + word, bit); });
  __syncthreads();
  scan(
      words, [&](int word) { return __popc(present[word]); },
      [&](int word, int sum) { before[word] = sum; });
  for_each_entry([&](Entry entry, int word, uint32_t bit) {
    chunk.entries[first + before[word] + __popc(present[word] & (bit - 1))] = entry;
  });
}

}  // namespace

cudaError_t make_lists(const Call& call, const Chunks& chunks, Interval batch,
                       cudaStream_t stream) {
  const auto run = [&](auto kernel, int blocks, int threads) {
    return launch(kernel, {int64_t{blocks} * batch.size(), threads}, stream, call, chunks, batch);
  };
  const Chunk& largest = chunks.first;
  const int warps = ceil_div(largest.teams(), kLanes) * largest.team_choices;
  const int blocks = ceil_div(warps, kThreads / kLanes);
  SEQWEAVE_TRY(run(count_kernel, blocks, kThreads));
  SEQWEAVE_TRY(run(place_kernel, 1, kScanThreads));
  SEQWEAVE_TRY(run(fill_kernel, blocks, kThreads));
  if (chunks.first.unordered == nullptr) return cudaSuccess;
  return run(order_kernel, chunks.first.num_lists(), kThreads);
}

}  // namespace seqweave::kernels::per_token
