#pragma once

#include <cstdint>
#include <vector>

#include "launcher/parameter.h"
#include "seqweave/mesh.h"
#include "support/tensors.h"

namespace seqweave::launcher {

/// AdamW on float32 master weights, with clipping and, for float16, a dynamic loss scale.
class Optimizer {
 public:
  Optimizer(std::vector<Parameter> parameters, TrainConfig config, Mesh mesh);

  /// Multiply the loss by this before backward.
  [[nodiscard]] double loss_scale() const { return loss_scale_; }

  /// Reduces the gradients over the mesh, applies and clears them, and returns their norm before
  /// clipping. A norm that is not finite leaves the weights alone: in float16 it lowers the loss
  /// scale, and otherwise it throws.
  double step();

 private:
  /// Parameters with the same weight decay.
  struct Group {
    double weight_decay;
    Tensors values{}, first_moments{}, second_moments{};
  };

  [[nodiscard]] double reduce_and_measure() const;
  void update(double gradient_factor);

  std::vector<Parameter> parameters_;
  TrainConfig config_;
  Mesh mesh_;
  std::vector<Group> groups_;
  int64_t updates_ = 0;
  double loss_scale_ = 1;
};

}  // namespace seqweave::launcher
