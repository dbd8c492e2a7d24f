// The order of backward's kernels, and the two small ones that open and close its workspace.
#include "attention/kernels/common/query_statistics.cuh"
#include "attention/kernels/sm90/backward.cuh"

namespace seqweave::kernels::sm90 {
namespace {

struct QuerySlot {
  int sample;
  int head;
  Slot slot;

  __device__ __forceinline__ QuerySlot(const AttentionParams& params,
                                       const QueryWorkspace& workspace, int number) {
    const Tokens& queries = params.mask.queries;
    sample = number / workspace.slots_per_head / params.heads.count;
    head = number / workspace.slots_per_head % params.heads.count;
    slot = queries.slot(queries.nth_slot(number % workspace.slots_per_head));
  }
};

/// From the last to the first, because the main kernel goes the other way: what one kernel touches
/// last is then still in L2 for the next.
__device__ __forceinline__ int own_slot() {
  return gridDim.x - 1 - blockIdx.x;
}

constexpr int kOpenThreads = kSlotTokens * kLanesPerRow;

/// A block computes one slot's statistics and zeroes its dq.
template <class Element>
__global__ __launch_bounds__(kOpenThreads) void open_workspace_kernel(
    const __grid_constant__ BackwardCall call) {
  const auto& [params, grads, workspace] = call;
  const int vectors = workspace.panels_per_slot * sizeof(GradientPanel) / sizeof(float4);
  float4* grad_q = reinterpret_cast<float4*>(workspace.grad_q) + int64_t{own_slot()} * vectors;
  for (int n = threadIdx.x; n < vectors; n += kOpenThreads) grad_q[n] = {};

  const QuerySlot queries(params, workspace, own_slot());
  const int row = threadIdx.x / kLanesPerRow;
  const int token = (queries.slot.rows >> row & 1) != 0 ? queries.slot.token + row : -1;
  const RowStatistics statistics =
      query_statistics<Element>(params, grads, queries.sample, queries.head, token,
                                workspace.is_folded || params.terms() == Terms::kBias);
  if (lane() % kLanesPerRow != 0) return;
  const auto write = [&](int number, RowStatistics values) {
    if (workspace.is_folded) {
      workspace.statistics_of<FoldedStatistics>(number).rows[row] =
          FoldedRow::of(values, params.scale);
    } else {
      SlotStatistics& slot = workspace.statistics_of<SlotStatistics>(number);
      slot.scaled_lse[SlotStatistics::place(row)] = values.scaled_lse;
      slot.out_dot_grad[SlotStatistics::place(row)] = values.out_dot_grad;
    }
  };
  write(own_slot(), statistics);
  if (own_slot() == 0) write(-1, {});
}

/// A warp scales and rounds one panel of dq, and a block one slot.
template <class Element>
__global__ void close_workspace_kernel(const __grid_constant__ BackwardCall call) {
  const auto& [params, grads, workspace] = call;
  const GradientPanel& panel =
      workspace.grad_q[int64_t{own_slot()} * workspace.panels_per_slot + warp()];
  RegisterTile<1, GradientPanel::kFragments> result;
#pragma unroll
  for (int n = 0; n < 2 * GradientPanel::kFragments; ++n) {
    result.add_vector(n, panel.at[n][lane()], {params.scale, params.scale});
  }
  const QuerySlot queries(params, workspace, own_slot());
  store_gradient<Element>(result.at[0], grads.grad_q, queries.sample, queries.head, queries.slot,
                          warp() * 64);
}

/// The workspace holds the main kernels' scratch, the statistics and perhaps dq, in this order.
struct WorkspaceShape {
  WorkspaceShape(const AttentionParams& params, const BackwardPlans& plans)
      : slots_per_head(params.mask.queries.num_slots()),
        slots(int64_t{params.batch} * params.heads.count * slots_per_head),
        panels_per_slot(plans.queries ? 0 : padded_head_dim(params) / 64),
        is_folded(!plans.queries && folds_statistics(padded_head_dim(params), params.terms())),
        scratch_bytes(std::max(
            Work(params, plans.keys, Pass::kKeyValueGradient).scratch_bytes(),
            plans.queries ? Work(params, *plans.queries, Pass::kQueryGradient).scratch_bytes()
                          : 0)) {}

  size_t bytes() const {
    return scratch_bytes + (slots + 1) * statistics_bytes() +
           slots * panels_per_slot * sizeof(GradientPanel);
  }

  QueryWorkspace in(void* memory) const {
    // After the statistics of spare slots, whose number is -1.
    char* statistics = static_cast<char*>(memory) + scratch_bytes + statistics_bytes();
    auto* grad_q = reinterpret_cast<GradientPanel*>(statistics + slots * statistics_bytes());
    return {statistics, panels_per_slot > 0 ? grad_q : nullptr, panels_per_slot, slots_per_head,
            is_folded};
  }

  size_t statistics_bytes() const {
    return is_folded ? sizeof(FoldedStatistics) : sizeof(SlotStatistics);
  }

  int slots_per_head;
  int64_t slots;
  int panels_per_slot;
  bool is_folded;
  size_t scratch_bytes;
};

}  // namespace

bool runs_on_current_device() {
  return is_loadable(open_workspace_kernel<__half>);
}

size_t backward_workspace_bytes(const AttentionParams& params, const BackwardPlans& plans) {
  return WorkspaceShape(params, plans).bytes();
}

cudaError_t backward(const AttentionParams& params, const GradientParams& grads,
                     const BackwardPlans& plans, void* workspace, const Streams& streams) {
  const WorkspaceShape shape(params, plans);
  const BackwardCall call{params, grads, shape.in(workspace)};
  const auto run = [&](Pass pass, const PlanView& plan, auto usual) {
    const Form form = form_of(pass, padded_head_dim(params), plan.owned_slots);
    if (form == Form::kPaired) return paired_gradient(pass, call, plan, workspace, streams);
    return (form == Form::kSerial ? serial_gradient : usual)(call, plan, workspace, streams);
  };
  return with_element(params, [&]<class Element>(Element) {
    SEQWEAVE_TRY(
        launch(open_workspace_kernel<Element>, {shape.slots, kOpenThreads}, streams.main, call));
    SEQWEAVE_TRY(run(Pass::kKeyValueGradient, plans.keys, key_value_gradient));
    if (plans.queries) return run(Pass::kQueryGradient, *plans.queries, query_gradient);
    return launch(close_workspace_kernel<Element>, {shape.slots, shape.panels_per_slot * kLanes},
                  streams.main, call);
  });
}

}  // namespace seqweave::kernels::sm90
