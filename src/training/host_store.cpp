#include "src/training/host_store.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace seqweave::detail {
namespace {

Tensors room_for(const Tensors& tensors, c10::Device device) {
  Tensors room;
  for (const at::Tensor& tensor : tensors) {
    room.push_back(at::empty_like(tensor, at::device(device).pinned_memory(tensor.is_cuda())));
  }
  return room;
}

}  // namespace

void HostStore::Layer::copy(const Tensors& to, const Tensors& from) {
  const auto start = [&] {
    for (size_t n = 0; n < to.size(); ++n) to[n].copy_(from[n], /*non_blocking=*/true);
  };
  if (computing.device().is_cpu()) return start();
  // One for the process, which has one GPU: others from the pool might be the attention's.
  static const c10::Stream side = c10::impl::VirtualGuardImpl(computing.device_type())
                                      .getStreamFromGlobalPool(computing.device());
  copying.emplace(computing.device_type());
  copying->record(computing);
  copying->block(side);
  const c10::StreamGuard on_side(side);
  start();
  copying->record(side);
}

Tensors HostStore::Layer::release() {
  if (copying) copying->block(computing);
  copying.reset();
  return std::exchange(near, {});
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the device has failed, which ends the run.
HostStore::~HostStore() {
  for (Layer& layer : layers_) layer.release();
}

size_t HostStore::add(const Tensors& tensors) {
  if (!layers_.empty()) layers_.back().release();
  const c10::Device device = tensors.front().device();
  Layer& layer = layers_.emplace_back(
      Layer{.computing = c10::impl::VirtualGuardImpl(device.type()).getStream(device)});
  // Without their history, which would lead back to this store.
  for (const at::Tensor& tensor : tensors) layer.near.push_back(tensor.detach());
  layer.far = room_for(layer.near, c10::kCPU);
  layer.copy(layer.far, layer.near);
  return layers_.size() - 1;
}

void HostStore::prefetch(size_t number) {
  Layer& layer = layers_.at(number);
  if (!layer.near.empty()) return;
  layer.near = room_for(layer.far, layer.computing.device());
  layer.copy(layer.near, layer.far);
}

Tensors HostStore::take(size_t number) {
  prefetch(number);
  return layers_.at(number).release();
}

}  // namespace seqweave::detail
