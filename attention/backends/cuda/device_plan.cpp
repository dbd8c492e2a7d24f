#include "attention/backends/cuda/device_plan.h"

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <span>

#include "attention/backends/cuda/kernel_call.h"
#include "attention/layout/layout_state.h"
#include "support/check.h"
#include "support/lru_cache.h"

namespace seqweave::attention {
namespace {

using PlanPointer = std::shared_ptr<const DevicePlan>;

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

PlanPointer upload(const layout::TilePlan& plan, c10::Device device) {
  const auto uploaded = std::make_shared<DevicePlan>();
  uploaded->view = plan.view([&]<class Element>(const std::vector<Element>& array) {
    const auto bytes = std::as_bytes(std::span(array));
    const at::Tensor host = at::empty({std::ssize(bytes)}, at::kByte);
    if (!bytes.empty()) std::memcpy(host.mutable_data_ptr(), bytes.data(), bytes.size());
    // A blocking copy, after which any stream may read it.
    return static_cast<const Element*>(
        uploaded->arrays.emplace_back(host.to(device)).const_data_ptr());
  });
  return uploaded;
}

size_t bytes_of(const PlanPointer& plan) {
  size_t bytes = 0;
  // The allocator rounds each up to so much.
  constexpr size_t kUnit = 512;
  for (const at::Tensor& array : plan->arrays)
    bytes += (array.nbytes() + kUnit - 1) / kUnit * kUnit;
  return bytes;
}

struct Plans {
  LruCache<std::vector<int64_t>, PlanPointer> recent{1024, size_t{512} << 20, bytes_of};
  std::mutex mutex;
  std::set<PlanPointer> captured;  // A graph may be replayed at any time, so these stay.
};

}  // namespace

PlanPointer cached_plan(const Problem& problem, const layout::PlanRequest& request) {
  // Never destroyed: CUDA may be gone before static destructors run.
  static Plans& plans = *new Plans;

  const layout::BlockTable table = problem.spec.options.layout.value().state().table();

  std::vector<int64_t> key = layout::plan_key(table, request);
  key.push_back(problem.q.get_device());
  const auto build = [&] {
    require(!is_capturing(), "run a sparse attention once before capturing it in a CUDA graph");
    return upload(layout::build_tile_plan(table, request), problem.q.device());
  };
  PlanPointer plan = plans.recent.get(key, build, layout::share_of_problem(table, request));
  if (is_capturing()) {
    const std::scoped_lock lock(plans.mutex);
    plans.captured.insert(plan);
  } else {
    // Should the cache drop the plan, its memory must outlast this stream's kernels.
    for (const at::Tensor& array : plan->arrays) {
      array.record_stream(c10::cuda::getCurrentCUDAStream());
    }
  }
  return plan;
}

PlanPointer new_plan(c10::Device device, const kernels::planner::Request& request) {
  require(
      kernels::planner::fits(request),
      "the mask is too large to plan in one call: use larger blocks, or fewer samples or heads");
  const auto plan = std::make_shared<DevicePlan>();
  const auto bytes = static_cast<int64_t>(kernels::planner::plan_bytes(request));
  const at::Tensor& memory =
      plan->arrays.emplace_back(at::empty({bytes}, at::device(device).dtype(at::kByte)));
  check_launch(kernels::planner::make_plan(request, memory.data_ptr(), plan->view,
                                           c10::cuda::getCurrentCUDAStream()));
  return plan;
}

}  // namespace seqweave::attention
