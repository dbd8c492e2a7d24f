// Communicators over a caller's c10d process groups.
#include "comm/c10d/process_group_transport.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "comm/c10d/c10d_transfer.h"
#include "comm/c10d/message_router.h"
#include "comm/stepwise_gather.h"
#include "comm/transport.h"
#include "support/check.h"

namespace seqweave {
namespace {

using comm::Group;
using comm::GroupHandle;
using comm::Ownership;

/// Gloo moves only some types.
at::Tensor as_bytes(const at::Tensor& flat) {
  return flat.as_strided({flat.numel()}, {1}).view(at::kByte);
}

std::vector<int64_t> in_bytes(at::IntArrayRef counts, const at::Tensor& tensor) {
  std::vector<int64_t> bytes = counts.vec();
  for (int64_t& count : bytes) count *= tensor.element_size();
  return bytes;
}

/// Later versions of PyTorch have renamed it.
template <class AnyGroup, class... Arguments>
c10::intrusive_ptr<c10d::Work> start_all_to_all(AnyGroup& group, Arguments&... arguments) {
  if constexpr (requires { group.all_to_all_single(arguments...); }) {
    return group.all_to_all_single(arguments...);
  } else {
    return group.alltoall_base(arguments...);
  }
}

/// With NCCL this makes the current stream wait, not the host.
void finish(const char* operation, const c10::intrusive_ptr<c10d::Work>& work) {
  detail::name_failure(operation, [&] { work->wait(); });
}

class GroupChannel final : public detail::DataChannel {
 public:
  GroupChannel(const comm::MessageGroups& groups, c10::Device device)
      : group_(groups.whole), router_(groups, device) {}

  void all_reduce_sum(const at::Tensor& tensor) override {
    std::vector<at::Tensor> tensors{tensor};
    const Group group = group_.lock();
    finish("all_reduce_sum", group->allreduce(tensors));
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{as_bytes(tensor)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    const Group group = group_.lock();
    finish("broadcast", group->broadcast(tensors, options));
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override {
    at::Tensor to = as_bytes(output);
    at::Tensor from = as_bytes(input);
    std::vector<int64_t> to_counts = in_bytes(output_counts, output);
    std::vector<int64_t> from_counts = in_bytes(input_counts, input);
    const Group group = group_.lock();
    finish("an all_to_all", start_all_to_all(*group, to, from, to_counts, from_counts));
  }

  std::unique_ptr<detail::Transfer> start(const detail::Messages& messages) override {
    return router_.start(messages);
  }

 private:
  GroupHandle group_;
  comm::MessageRouter router_;
};

/// CPU tensors through a group that has only a GPU backend.
class StagedChannel final : public detail::DataChannel {
 public:
  StagedChannel(const comm::MessageGroups& groups, c10::Device device)
      : device_(device), channel_(groups, device) {}

  void all_reduce_sum(const at::Tensor& tensor) override {
    const at::Tensor staged = tensor.to(device_);
    channel_.all_reduce_sum(staged);
    tensor.copy_(staged);
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    const at::Tensor staged = tensor.to(device_);
    channel_.broadcast(staged, root);
    tensor.copy_(staged);
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override {
    const at::Tensor staged = output.new_empty(output.sizes(), output.options().device(device_));
    channel_.all_to_all(staged, input.to(device_), output_counts, input_counts);
    output.copy_(staged);
  }

  std::unique_ptr<detail::Transfer> start(const detail::Messages& /*messages*/) override {
    fail("shards on the CPU need a process group with a CPU backend");
  }

 private:
  c10::Device device_;
  GroupChannel channel_;
};

/// The CPU if the group has a backend for it.
c10::Device device_for_host_values(const Group& group) {
  const std::vector<c10::Device> devices = group->getDeviceTypes();
  require(!devices.empty(), "the process group has no backend");
  if (std::ranges::any_of(devices, &c10::Device::is_cpu)) return c10::kCPU;
  return c10::impl::VirtualGuardImpl(devices.front().type()).getDevice();
}

std::unique_ptr<detail::DataChannel> host_channel(const comm::MessageGroups& groups,
                                                  c10::Device device) {
  if (device.is_cpu()) return std::make_unique<GroupChannel>(groups, device);
  return std::make_unique<StagedChannel>(groups, device);
}

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()};
}

class GroupTransport final : public detail::Transport {
 public:
  GroupTransport(const Group& device, const Group& host, Ownership ownership)
      : rank_(device->getRank()),
        size_(device->getSize()),
        device_groups_{.whole = {device, ownership}},
        host_groups_{.whole = {host, ownership}},
        host_device_(device_for_host_values(host)),
        host_(host_channel(host_groups_, host_device_)) {
    require(host->getRank() == rank_ && host->getSize() == size_,
            "this is rank {} of {} in the process group, but {} of {} in its host group", rank_,
            size_, host->getRank(), host->getSize());
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  const char* operation) override {
    if (size_ > comm::kMostRanksForDirectGather && host_device_.is_cpu()) {
      gather_stepwise(own, all, operation);
    } else {
      gather_directly(own, all, operation);
    }
  }

  detail::DataChannel& channel(c10::Device device) override {
    if (device.is_cpu()) return *host_;
    return on_device_.try_emplace(device, device_groups_, device).first->second;
  }

  void lend_ulysses_group(const Group& group) {
    const GroupHandle handle(group, Ownership::kBorrowed);
    device_groups_.ulysses.insert_or_assign(group->getSize(), handle);
    if (device_for_host_values(group).is_cpu()) {
      host_groups_.ulysses.insert_or_assign(group->getSize(), handle);
    }
  }

 private:
  // As an all-to-all, which is one step where Gloo's all-gather is a ring.
  void gather_directly(std::span<const std::byte> own, std::span<std::byte> all,
                       const char* operation) const {
    at::Tensor sent = at::empty({std::ssize(all)}, at::kByte);
    auto next = bytes_of(sent).begin();
    for (int peer = 0; peer < size_; ++peer) next = std::ranges::copy(own, next).out;
    sent = sent.to(host_device_);
    at::Tensor received = at::empty({std::ssize(all)}, sent.options());
    std::vector<int64_t> counts(size_, std::ssize(own));
    const Group group = host_groups_.whole.lock();
    finish(operation, start_all_to_all(*group, received, sent, counts, counts));
    received = received.cpu();
    std::ranges::copy(bytes_of(received), all.begin());
  }

  void gather_stepwise(std::span<const std::byte> own, std::span<std::byte> all,
                       const char* operation) const {
    const c10::intrusive_ptr<c10d::Backend> backend =
        host_groups_.whole.lock()->getBackend(c10::kCPU);
    const at::Tensor staging = at::empty({std::ssize(all)}, at::kByte);
    comm::gather_stepwise(
        rank_, size_, own, all, bytes_of(staging), [&](const comm::GatherStep& step) {
          const auto bytes = static_cast<int64_t>(step.bytes);
          std::vector<at::Tensor> received{
              staging.narrow(0, static_cast<int64_t>(step.offset), bytes)};
          std::vector<at::Tensor> sent{staging.narrow(0, 0, bytes)};
          detail::name_failure(operation, [&] {
            const auto receiving = backend->recv(received, step.from, detail::kGatherTag);
            const auto sending = backend->send(sent, step.to, detail::kGatherTag);
            receiving->wait();
            sending->wait();
          });
        });
  }

  int rank_;
  int size_;
  comm::MessageGroups device_groups_;
  comm::MessageGroups host_groups_;
  c10::Device host_device_;
  std::unique_ptr<detail::DataChannel> host_;
  std::unordered_map<c10::Device, GroupChannel> on_device_;
};

Communicator communicator_over(const Group& group, const Group& host, Ownership ownership) {
  require(group && host, "a communicator cannot be made from a null process group");
  return Communicator(std::make_shared<GroupTransport>(group, host, ownership));
}

}  // namespace

Communicator Communicator::from_process_group(const Group& group) {
  return from_process_group(group, group);
}

Communicator Communicator::from_process_group(const Group& group, const Group& host) {
  return communicator_over(group, host, Ownership::kShared);
}

Communicator comm::borrow_process_group(const Group& group, const Group& host) {
  return communicator_over(group, host, Ownership::kBorrowed);
}

void comm::lend_ulysses_group(const Communicator& sequence, const Group& group) {
  dynamic_cast<GroupTransport&>(sequence.transport()).lend_ulysses_group(group);
}

}  // namespace seqweave
