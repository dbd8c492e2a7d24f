// Custom autograd functions from two closures. It keeps LibTorch's slow autograd headers in one
// file.
#pragma once

#include <functional>

#include "support/tensors.h"

namespace seqweave {

struct Recorded {
  Tensors outputs;
  Tensors saved{};  ///< Handed to backward. Autograd frees them, and notices in-place changes.
};

/// Returns a gradient for each input. It outlives the call, so it must own what it captures.
using BackwardFunction = std::function<Tensors(const Tensors& grad_outputs, const Tensors& saved)>;

/// Runs `forward` as one autograd node over `inputs`, which must be defined.
Tensors differentiable(const Tensors& inputs, const std::function<Recorded()>& forward,
                       BackwardFunction backward);

using LinearMap = std::function<at::Tensor(const at::Tensor&)>;

/// The same for a map of one tensor whose backward needs nothing saved.
at::Tensor differentiable(const at::Tensor& input, const LinearMap& forward, LinearMap backward);

}  // namespace seqweave
