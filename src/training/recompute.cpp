#include "src/training/recompute.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <utility>

#include "attention/ops/kept_results.h"
#include "support/differentiable.h"

namespace seqweave::detail {
namespace {

/// Runs maps that take each token alone on a tile of tokens at a time.
class Tiles {
 public:
  using Map = std::function<Tensors(const Tensors& tiles, int64_t first_token)>;

  Tiles(const at::Tensor& like, int64_t tile_tokens)
      : tokens_(like.size(1)),
        step_(std::max<int64_t>(tile_tokens / std::max<int64_t>(like.size(0), 1), 1)) {}

  [[nodiscard]] Tensors results(const Map& map, const Tensors& inputs) const {
    if (is_one()) return map(inputs, 0);
    Tensors wholes;
    for (int64_t first = 0; first < tokens_; first += step_) {
      const Tensors tiles = map(cut(inputs, first), first);
      for (size_t n = 0; n < tiles.size(); ++n) {
        std::vector<int64_t> sizes = tiles[n].sizes().vec();
        sizes[1] = tokens_;
        if (first == 0) wholes.push_back(tiles[n].new_empty(sizes));
        wholes[n].slice(1, first, first + step_).copy_(tiles[n]);
      }
    }
    return wholes;
  }

  /// Of the inputs, given those of the results. The weights' gradients grow on the way.
  [[nodiscard]] Tensors gradients(const Map& map, const Tensors& inputs,
                                  const Tensors& grads) const {
    const auto of_tile = [&](const Tensors& tiles, int64_t first) {
      Tensors leaves;
      for (const at::Tensor& tile : tiles) leaves.push_back(tile.detach().requires_grad_());
      const c10::AutoGradMode recording(true);
      torch::autograd::backward(map(leaves, first), cut(grads, first));
      for (at::Tensor& leaf : leaves) leaf = at::Tensor(leaf.grad());
      return leaves;
    };
    const c10::NoGradGuard not_recording;
    return results(of_tile, inputs);
  }

  /// Results with a history. That of several tiles holds only the inputs.
  [[nodiscard]] Tensors recorded(const Map& map, const Tensors& inputs) const {
    if (is_one()) return map(inputs, 0);
    return differentiable(
        inputs, [&] { return Recorded{.outputs = results(map, inputs), .saved = inputs}; },
        [*this, map](const Tensors& grads, const Tensors& saved) {
          return gradients(map, saved, grads);
        });
  }

 private:
  [[nodiscard]] bool is_one() const { return tokens_ <= step_; }

  [[nodiscard]] Tensors cut(Tensors tensors, int64_t first) const {
    for (at::Tensor& tensor : tensors) tensor = tensor.slice(1, first, first + step_);
    return tensors;
  }

  int64_t tokens_;
  int64_t step_;
};

class Layer {
 public:
  Layer(const at::Tensor& input, const LayerParts& parts, const Recomputation& how)
      : before_([map = parts.before](const Tensors& x, int64_t first) { return map(x[0], first); }),
        across_tokens_(parts.across_tokens),
        after_([map = parts.after](const Tensors& x, int64_t) { return Tensors{map(x[0], x[1])}; }),
        how_(how),
        tiles_(input, how.tile_tokens) {}

  Recorded forward(const at::Tensor& input) {
    at::Tensor attended;
    const auto attend = [&] { attended = across_tokens_(tiles_.results(before_, {input})); };
    Tensors saved;
    if (how_.keeps_attention) {
      saved = attention::keeping_results(attend);
    } else {
      attend();
    }
    saved.push_back(input);
    if (how_.offload) number_ = how_.offload->add(std::exchange(saved, {}));
    return {.outputs = tiles_.results(after_, {input, attended}), .saved = std::move(saved)};
  }

  [[nodiscard]] at::Tensor backward(const at::Tensor& grad, Tensors saved) const {
    if (how_.offload) saved = how_.offload->take(number_);
    const c10::AutoGradMode recording(true);
    const at::Tensor input = saved.back().detach().requires_grad_();
    saved.pop_back();
    at::Tensor attended;
    attention::with_kept_results(saved, [&] {
      const Tensors operands = tiles_.recorded(before_, {input});
      // Not earlier, because memory peaks in attention's backward.
      if (how_.offload && number_ > 0) {
        operands.front().register_hook(
            [this](const at::TensorBase& /*grad*/) { how_.offload->prefetch(number_ - 1); });
      }
      attended = across_tokens_(operands);
    });
    const Tensors grads = tiles_.gradients(after_, {input, attended}, {grad});
    input.mutable_grad() = grads[0];  // What comes through attention is added in place.
    attended.backward(grads[1]);
    return input.grad();
  }

 private:
  Tiles::Map before_;
  std::function<at::Tensor(const Tensors&)> across_tokens_;
  Tiles::Map after_;
  Recomputation how_;
  Tiles tiles_;
  size_t number_ = 0;  // In `how_.offload`.
};

}  // namespace

at::Tensor recomputed(const at::Tensor& input, const LayerParts& parts, const Recomputation& how) {
  const auto layer = std::make_shared<Layer>(input, parts, how);
  return differentiable(
             {input}, [&] { return layer->forward(input); },
             [layer](const Tensors& grads, const Tensors& saved) {
               return Tensors{layer->backward(grads.front(), saved)};
             })
      .front();
}

}  // namespace seqweave::detail
