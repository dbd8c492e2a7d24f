// How a thread block goes through its steps, with the next one's rows and the entries of the one
// after that on their way.
#pragma once

#include "attention/kernels/per_token/chunk.h"
#include "attention/kernels/per_token/early_launch.cuh"
#include "attention/kernels/sm90/tile.cuh"

namespace seqweave::kernels::per_token {

/// A warpgroup computes kStepRows rows of a product.
constexpr int kGroupWarps = kStepRows / kSlotTokens;
constexpr int kGroupThreads = kGroupWarps * kLanes;

/// Rows of queries or of keys, in the layout that wgmma needs and that ldmatrix reads as well.
template <int kRows, int kColumns>
using Tile = sm90::Tile<kRows / kSlotTokens, kColumns>;

/// A warp copies so many rows at once, a vector of each panel for each lane.
constexpr int kCopiedRows = kLanes * kVectorElements / sm90::kPanelColumns;

/// Starts copying kRows rows of a tile, from `first_row` on, which is a multiple of 8. The first
/// lanes name one each. A row whose bit is in `missing` becomes zero, as do the columns past
/// the width.
template <int kRows, int kSlots, int kColumns>
__device__ __forceinline__ void copy_rows(sm90::Tile<kSlots, kColumns>& tile, int first_row,
                                          const TensorView& tensor, int sample, int head, int token,
                                          uint32_t missing) {
  // Products without a sign take fewer instructions.
  const auto widened = [](int number) { return uint64_t{static_cast<uint32_t>(number)}; };
  const auto named = reinterpret_cast<uint64_t>(
      tensor.data + widened(sample) * tensor.sample_stride + widened(head) * tensor.head_stride +
      widened(token) * widened(tensor.token_stride));
  const uint32_t row = ptx::fresh_thread_index() % kLanes / 8;
  const uint32_t vector = ptx::fresh_thread_index() % 8;
  const uint32_t address =
      ptx::shared_address(&tile) + (first_row + row) * 128 + (vector ^ row) * 16;
  bool copied[tile.kPanels];
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    const int column = panel * sm90::kPanelColumns + vector * kVectorElements;
    copied[panel] = column < tensor.width;
  }
#pragma unroll
  for (int n = 0; n < kRows; n += kCopiedRows) {
    const auto* source =
        reinterpret_cast<const uint4*>(__shfl_sync(ptx::kAllLanes, named, n + row)) + vector;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      ptx::copy_async<16>((address ^ n % 8 * 16) + n * 128 + panel * tile.kPanelBytes,
                          source + panel * 8, copied[panel] && (missing >> row >> n & 1) == 0);
    }
  }
}

/// A row of a step. Only `exists` has a meaning for one past the end of the list.
struct Row {
  bool exists;
  int token;
  int head;
  int place;  ///< Of its partial result.
  int first_key;
  int last_key;
};

/// What a walk keeps in shared memory.
struct WalkState {
  static constexpr uint32_t kDepth = 3;
  Step steps[kDepth];
  Entry entries[kDepth][kStepRows];
  uint32_t present_keys[kWideTile / kLanes];  ///< A bit for each loaded key that has a token.
};

/// A worker begins at the start of a list, and leaves for last the rest of the list that its share
/// begins in. Workers then pass through the tokens in step, and find each other's queries in the L2
/// cache. The numbers of steps count in the order of the walk.
template <int kKeys, int kThreads>
class Walk {
 public:
  __device__ __forceinline__ Walk(const AttentionParams& params, const Chunk& chunk,
                                  WalkState& state)
      : params_(params), chunk_(chunk), state_(state), steps_(chunk.steps_of(blockIdx.x)) {
    wrap_ =
        steps_.size() == 0 ? 0 : steps_.begin + greater(steps_.end - chunk.turns[blockIdx.x], 0);
    fetch_entries(steps_.begin);
    fetch_entries(steps_.begin + 1);
    ptx::wait_for_copies();
    __syncthreads();
  }

  /// Before the first write, which reuses the memory that the last launch merges. The next merge
  /// may then fill what this launch leaves idle.
  __device__ __forceinline__ static void take_turn() {
    await_last_launch();
    admit_next_launch();
  }

  __device__ __forceinline__ Interval steps() const { return steps_; }
  __device__ __forceinline__ const Step& step(int n) const {
    return state_.steps[n % WalkState::kDepth];
  }
  /// Whether the block is done with these keys after step n.
  __device__ __forceinline__ bool ends_keys(int n) const {
    return n + 1 == steps_.end || n + 1 == wrap_ || step(n).ends_list;
  }

  __device__ __forceinline__ Row row(int n, int index) const {
    const Entry entry = state_.entries[n % WalkState::kDepth][index >> chunk_.team_bits];
    const int in_team = chunk_.head_in_team(index);
    const int query = entry.query();
    return {index < step(n).rows,
            chunk_.tokens.begin + (query >> chunk_.head_bits),
            (query & ((1 << chunk_.head_bits) - 1)) + in_team,
            (entry.choice() << chunk_.team_bits) + in_team,
            entry.first_key(),
            entry.last_key()};
  }

  /// The row of which this lane holds one half of its fragments.
  __device__ __forceinline__ Row own_row(int n, int half) const {
    const uint32_t thread = ptx::fresh_thread_index();
    return row(n, thread / kLanes % kGroupWarps * kSlotTokens + half * 8 + thread % kLanes / 4);
  }

  /// A bit for each of 32 keys that a row of step n sees. All are set if the row does not exist.
  __device__ __forceinline__ uint32_t visible_keys(int n, const Row& row, int word) const {
    const auto below = [&](int key) {
      return __funnelshift_lc(ptx::kAllLanes, 0, greater(key - word * kLanes, 0));
    };
    uint32_t visible = state_.present_keys[word] & below(row.last_key + 1) & ~below(row.first_key);
    const Mask& mask = params_.mask;
    if (mask.spans != nullptr && row.exists) {
      const Spans* of_keys = mask.spans + int64_t{step(n).sample} * mask.sequence_length +
                             step(n).first_position + word * kLanes;
      const int query = position_of(mask.queries, row.token);
#pragma unroll 1
      for (uint32_t rest = visible; rest != 0; rest &= rest - 1) {
        const Spans spans = of_keys[__ffs(rest) - 1];
        if (!spans.of[0].contains(query) && !spans.of[1].contains(query)) visible ^= rest & -rest;
      }
    }
    return row.exists ? visible : ptx::kAllLanes;
  }

  /// It replaces those of step n - 3.
  __device__ __forceinline__ void fetch_entries(int n) const {
    if (n >= steps_.end) return;
    const int thread = ptx::fresh_thread_index();
    const int source = n - wrap_ + (n < wrap_ ? steps_.end : steps_.begin);
    if (2 * thread < chunk_.step_entries()) {
      ptx::copy_async<16>(ptx::shared_address(&state_.entries[n % WalkState::kDepth][2 * thread]),
                          chunk_.entries + source * chunk_.step_entries() + 2 * thread, true);
    } else if (thread == kThreads - 1) {
      ptx::copy_async<16>(ptx::shared_address(&step(n)), chunk_.steps + source, true);
    }
  }

  /// Starts gathering a warp's share of the rows of step n. `copies(copy, row, index, exists)` must
  /// call `copy(tile, tensor)` for each tensor. It is told of one row of that share. Past the end
  /// of a list its last row stands again.
  template <class Copies>
  __device__ __forceinline__ void gather(int n, Copies copies) {
    constexpr int kRows = kStepRows / kWarps;
    const uint32_t thread = ptx::fresh_thread_index();
    const int first = thread / kLanes * kRows;
    const int index = first + thread % kRows;
    const int rows = step(n).rows;
    const Row own = row(n, lesser(index, rows - 1));
    const int sample = step(n).sample;
    row_is_cut_ = own.last_key - own.first_key < kKeys - 1;
    const auto copy = [&](auto& tile, const TensorView& tensor) {
      copy_rows<kRows>(tile, first, tensor, sample, own.head, own.token, 0);
    };
    copies(copy, own, index, index < rows);
  }

  /// Waits for all that was started. Returns whether the step that was gathered last needs a mask.
  template <class Products>
  __device__ __forceinline__ bool await_step() const {
    ptx::wait_for_copies();
    Products::publish_tiles();
    return __syncthreads_or(row_is_cut_ || keys_are_cut_) != 0;
  }

  /// The token of one of a step's keys, or -1 if the call does not hold it or it is padding.
  __device__ __forceinline__ int key_token(const Step& step, int key) const {
    const Mask& mask = params_.mask;
    const int position = step.first_position + key;
    const int token = key < step.keys ? token_at(mask.keys, position) : -1;
    if (token < 0 || mask.key_mask == nullptr) return token;
    return mask.key_mask[int64_t{step.sample} * mask.sequence_length + position] ? token : -1;
  }

  /// Starts loading the keys and values of step n, once all warps are done with the earlier ones.
  template <class KeyTile>
  __device__ __forceinline__ void load_keys(int n, KeyTile& k, KeyTile& v) {
    constexpr int kRows = kKeys / kWarps;
    const Step keys = step(n);
    const uint32_t thread = ptx::fresh_thread_index();
    const int first = thread / kLanes * kRows;
    const int token = key_token(keys, first + thread % kRows);
    const uint32_t present = __ballot_sync(ptx::kAllLanes, token >= 0);
    keys_are_cut_ = token < 0 || params_.mask.spans != nullptr;
    __syncthreads();
    copy_rows<kRows>(k, first, params_.k, keys.sample, keys.kv_head, token, ~present);
    copy_rows<kRows>(v, first, params_.v, keys.sample, keys.kv_head, token, ~present);
    using Bits = std::conditional_t<kRows == 32, uint32_t,
                                    std::conditional_t<kRows == 16, uint16_t, uint8_t>>;
    static_assert(kRows == 8 * sizeof(Bits));
    if (thread % kLanes == 0) reinterpret_cast<Bits*>(state_.present_keys)[first / kRows] = present;
  }

  /// The places of this lane's two rows, or -1 for one that does not exist.
  __device__ __forceinline__ int2 own_places(int n) const {
    const auto place = [](const Row& own) { return own.exists ? own.place : -1; };
    return {place(own_row(n, 0)), place(own_row(n, 1))};
  }

 private:
  static constexpr int kWarps = kThreads / kLanes;

  const AttentionParams& params_;
  const Chunk& chunk_;
  WalkState& state_;
  Interval steps_;
  int wrap_;  ///< Where the walk goes back to the start of the share.
  bool row_is_cut_ = false;
  bool keys_are_cut_ = false;
};

}  // namespace seqweave::kernels::per_token
