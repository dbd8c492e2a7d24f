// Messages through a backend of torch.distributed.
#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/util/Exception.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/transport.h"
#include "support/check.h"

namespace seqweave::detail {

/// Clear of the tags that the group's owner is likely to use.
constexpr int kGatherTag = 0x5e90000 - 1;
constexpr int kFirstTransferTag = kGatherTag + 1;

/// Runs a call that depends on other ranks. A backend's own error does not say what it was for.
template <class Call>
void name_failure(std::string_view operation, const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  const auto explanation = [&] {
    return fmt::format(
        "this rank waited {:.1f} s for the others in {}, and the process group failed; a rank may "
        "have stopped, or make other calls (the group's timeout sets the wait)",
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), operation);
  };
  try {
    call();
  } catch (c10::Error& error) {
    // Callers catch PyTorch's errors by their types.
    error.add_context(explanation());
    throw;
  } catch (const std::exception& error) {
    fail("{}: {}", explanation(), error.what());
  }
}

/// All messages in one NCCL group, which is one kernel and cannot deadlock on their order.
class GroupedTransfer final : public Transfer {
 public:
  GroupedTransfer(c10d::Backend& backend, const Messages& messages) {
    if (messages.empty()) return;
    backend.startCoalescing();
    for (const Message& message : messages.sends) {
      std::vector<at::Tensor> tensors{borrowed(message.tensor)};
      backend.send(tensors, message.peer, 0);
    }
    for (const Message& message : messages.receives) {
      std::vector<at::Tensor> tensors{borrowed(message.tensor)};
      backend.recv(tensors, message.peer, 0);
    }
    work_ = backend.endCoalescing();
  }

  void wait() override {
    if (work_) work_->wait();
  }

 private:
  /// c10d would hold the allocator's own tensors back from reuse until the GPU has caught up with
  /// the host, and a ring would come to occupy a buffer for each of its steps.
  static at::Tensor borrowed(const at::Tensor& tensor) {
    // From the start of the allocation, which the cudaMallocAsync allocator insists on.
    const int64_t offset = tensor.storage_offset() * tensor.element_size();
    return at::from_blob(tensor.storage().mutable_data(),
                         {offset + static_cast<int64_t>(tensor.nbytes())},
                         tensor.options().dtype(at::kByte))
        .slice(0, offset);
  }

  c10::intrusive_ptr<c10d::Work> work_;
};

/// Each message on its own and from the host's memory, as Gloo needs it.
class HostTransfer final : public Transfer {
 public:
  HostTransfer(c10d::Backend& backend, const Messages& messages) {
    if (messages.empty()) return;
    operation_ = messages.name();
    std::map<int, int> received;
    std::map<int, int> sent;
    for (const Message& message : messages.receives) {
      // The copy also waits for earlier users of the memory: `wait` may fill it on another stream.
      std::vector<at::Tensor> tensors{message.tensor.cpu()};
      if (!message.tensor.is_cpu()) staged_.emplace_back(message.tensor, tensors.front());
      name_failure(operation_, [&] {
        works_.push_back(
            backend.recv(tensors, message.peer, kFirstTransferTag + received[message.peer]++));
      });
    }
    for (const Message& message : messages.sends) {
      std::vector<at::Tensor> tensors{message.tensor.cpu()};
      name_failure(operation_, [&] {
        works_.push_back(
            backend.send(tensors, message.peer, kFirstTransferTag + sent[message.peer]++));
      });
    }
  }

  void wait() override {
    name_failure(operation_, [&] {
      for (const auto& work : std::exchange(works_, {})) work->wait();
    });
    for (const auto& [target, arrived] : std::exchange(staged_, {})) target.copy_(arrived);
  }

 private:
  std::string operation_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;
};

}  // namespace seqweave::detail
