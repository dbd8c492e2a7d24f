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
      return differentiate(map, tiles, first, grads);
    };
    return results(of_tile, inputs);
  }

  /// The same for one input, whose gradient is added to `sum`.
  void add_gradient(const Map& map, const at::Tensor& input, const Tensors& grads,
                    const at::Tensor& sum) const {
    for (int64_t first = 0; first < tokens_; first += step_) {
      cut({sum}, first)[0].add_(differentiate(map, cut({input}, first), first, grads)[0]);
    }
  }

  [[nodiscard]] bool is_one() const { return tokens_ <= step_; }

 private:
  [[nodiscard]] Tensors differentiate(const Map& map, Tensors tiles, int64_t first,
                                      const Tensors& whole_grads) const {
    for (at::Tensor& tile : tiles) tile = tile.detach().requires_grad_();
    const c10::AutoGradMode recording(true);
    torch::autograd::backward(map(tiles, first), cut(whole_grads, first));
    for (at::Tensor& tile : tiles) tile = at::Tensor(tile.grad());
    return tiles;
  }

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
        after_(parts.after),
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
    return {.outputs = tiles_.results(after(/*needs_values=*/true), {input, attended}),
            .saved = std::move(saved)};
  }

  [[nodiscard]] at::Tensor backward(const at::Tensor& grad, Tensors saved) const {
    if (how_.offload) saved = how_.offload->take(number_);
    const at::Tensor input = saved.back().detach().requires_grad_();
    saved.pop_back();
    if (tiles_.is_one()) {
      prefetch();
      attend_backward(input, [&] { return before_({input}, 0); }, saved, grad);
      return input.grad();
    }
    // Autograd stops at the operands. Unlike leaves, these do not hold their memory to the end.
    Tensors of_operands;
    const auto operands = [&] {
      return differentiable(
          {input}, [&] { return Recorded{.outputs = tiles_.results(before_, {input})}; },
          [&of_operands](const Tensors& grads, const Tensors& /*saved*/) {
            of_operands = grads;
            return Tensors(1);
          });
    };
    attend_backward(input, operands, saved, grad);
    saved.clear();
    prefetch();  // Not earlier, because memory peaks in attention's backward.
    tiles_.add_gradient(before_, input, of_operands, input.grad());
    return input.grad();
  }

 private:
  [[nodiscard]] Tiles::Map after(bool needs_values) const {
    return [this, needs_values](const Tensors& x, int64_t /*first_token*/) {
      return Tensors{after_(x[0], x[1], needs_values)};
    };
  }

  /// Through `after` and attention, into the gradient of `input`.
  void attend_backward(const at::Tensor& input, c10::function_ref<Tensors()> operands,
                       const Tensors& kept, const at::Tensor& grad) const {
    at::Tensor attended;
    attention::with_kept_results(kept, [&] {
      const c10::AutoGradMode recording(true);
      attended = across_tokens_(operands());
    });
    const Tensors grads =
        tiles_.gradients(after(/*needs_values=*/false), {input, attended}, {grad});
    input.mutable_grad() = grads[0];
    attended.backward(grads[1]);
  }

  void prefetch() const {
    if (how_.offload && number_ > 0) how_.offload->prefetch(number_ - 1);
  }

  Tiles::Map before_;
  std::function<at::Tensor(const Tensors&)> across_tokens_;
  decltype(LayerParts::after) after_;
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
