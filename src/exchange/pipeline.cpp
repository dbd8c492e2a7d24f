#include "src/exchange/pipeline.h"

#include <utility>

namespace seqweave::detail {

Pipeline::Pipeline(const Communicator& group, c10::Device device, int ulysses_size)
    : device_(device), channel_(group.transport().channel(device)) {
  queued_.ulysses_size = ulysses_size;
}

void Pipeline::send(const Message& message) {
  if (message.tensor.numel() > 0) queued_.sends.push_back(message);
}

void Pipeline::receive(const Message& message) {
  if (message.tensor.numel() > 0) queued_.receives.push_back(message);
}

void Pipeline::then(std::function<void()> action) {
  on_arrival_.push_back(std::move(action));
}

void Pipeline::stage(const Work& work) {
  const std::unique_ptr<Transfer> transfer = channel_.start(queued_);
  std::function<void()> await_transfer;
  if (!queued_.empty()) await_transfer = [&] { transfer->wait(); };
  try {
    if (work && !failure_) work(await_transfer);
  } catch (...) {
    fail(HeldException::current());
  }
  transfer->wait();
  queued_.sends.clear();
  queued_.receives.clear();
  for (const auto& action : std::exchange(on_arrival_, {})) action();
}

void Pipeline::fail(HeldException error) {
  if (!failure_) failure_ = std::move(error);
}

void Pipeline::rethrow() const {
  if (failure_) failure_.rethrow();
}

}  // namespace seqweave::detail
