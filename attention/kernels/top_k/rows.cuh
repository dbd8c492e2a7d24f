// What both ways of choosing know about a row.
#pragma once

#include <climits>

#include "attention/kernels/top_k/best_blocks.cuh"
#include "attention/kernels/top_k/top_k.h"

namespace seqweave::kernels::top_k {

/// Which key blocks a row may have.
class RowRules {
 public:
  __device__ RowRules(const ChoiceParams& params, int sample, int row) : params_(params) {
    const int length = params.mask.sequence_length;
    if (params.real_before != nullptr) real_before_ = params.real_before + sample * (length + 1L);
    if (row >= params.queries.run.end) return;
    const int first = row * params.query_block;
    const int end = lesser(first + params.query_block, params.query_length);
    reach_ = Interval{params.mask.reach(Side::kQueries, sample, first).begin,
                      params.mask.reach(Side::kQueries, sample, end - 1).end}
                 .intersect({0, length});
    const int offset = length - params.query_length;
    own = Interval{greater(first + offset, 0), end + offset}.in_units(params.key_block);
    in_reach = reach_.in_units(params.key_block);
  }

  /// Of a block, among those positions.
  __device__ int real_keys(int block, Interval within) const {
    const Interval keys =
        within.intersect({block * params_.key_block, (block + 1) * params_.key_block});
    if (real_before_ == nullptr || keys.size() == 0) return keys.size();
    return real_before_[keys.end] - real_before_[keys.begin];
  }

  __device__ bool sees(int block) const { return real_keys(block, reach_) > 0; }

  __device__ double inverse_count(int block) const {
    return 1.0 / greater(real_keys(block, {0, params_.mask.sequence_length}), 1);
  }

  Interval own{0, 0};
  Interval in_reach{0, 0};

 private:
  const ChoiceParams& params_;
  const int* real_before_ = nullptr;
  Interval reach_{0, 0};
};

/// Puts a row's own blocks into its heap, and returns the blocks that any row of the thread block
/// may choose. All threads must call it.
template <class Best>
__device__ __forceinline__ Interval start_choice(const RowRules& rules, bool has_row, Best& best,
                                                 Interval& shared_blocks) {
  if (threadIdx.x == 0) shared_blocks = {INT_MAX, 0};
  __syncthreads();
  if (has_row) {
    best.clear();
    for (int block = rules.own.begin; block < rules.own.end; ++block) {
      best.replace_worst(kFirstRank, block);
    }
    if (rules.in_reach.size() > 0) {
      atomicMin(&shared_blocks.begin, rules.in_reach.begin);
      atomicMax(&shared_blocks.end, rules.in_reach.end);
    }
  }
  __syncthreads();
  return shared_blocks;
}

__device__ __forceinline__ int* choice_of(const ChoiceParams& params, int64_t sample_head,
                                          int row) {
  return params.chosen + sample_head * params.chosen_head_stride + int64_t{row} * params.k;
}

}  // namespace seqweave::kernels::top_k
