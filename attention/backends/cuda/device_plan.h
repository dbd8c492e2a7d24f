#pragma once

#include <memory>
#include <vector>

#include "attention/kernels/planner/planner.h"
#include "attention/spec/derived.h"

namespace seqweave::attention {

/// A tile plan in GPU memory.
struct DevicePlan {
  kernels::PlanView view{};
  std::vector<at::Tensor> arrays;
};

// Both are ready for a launch on the current stream.

/// The plan of the problem's layout. Only its first use waits for the device.
std::shared_ptr<const DevicePlan> cached_plan(const Problem& problem,
                                              const layout::PlanRequest& request);

/// A plan that the device makes.
std::shared_ptr<const DevicePlan> new_plan(c10::Device device,
                                           const kernels::planner::Request& request);

}  // namespace seqweave::attention
