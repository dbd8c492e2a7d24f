#include "comm/c10d/message_router.h"

#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <vector>

#include "comm/c10d/c10d_transfer.h"
#include "support/check.h"

namespace seqweave::comm {
namespace {

using detail::Message;
using detail::Messages;
using detail::Transfer;

struct TransferPair final : Transfer {
  void wait() override {
    within->wait();
    across->wait();
  }

  std::unique_ptr<Transfer> within, across;
};

}  // namespace

GroupHandle::GroupHandle(const Group& group, Ownership ownership)
    : group_(group), kept_(ownership == Ownership::kShared ? group : Group()) {}

Group GroupHandle::lock() const {
  Group group = group_.lock();
  require(group.defined(), "the process group has been destroyed");
  return group;
}

std::unique_ptr<Transfer> MessageRouter::start(const Messages& messages) {
  const Group whole = groups_->whole.lock();
  const auto lent = groups_->ulysses.find(messages.ulysses_size);
  const Group ulysses = lent == groups_->ulysses.end() ? Group() : lent->second.lock();
  if (!goes_through_host(whole) &&
      connected_.emplace(messages.ulysses_size, ulysses.get()).second) {
    connect(whole, ulysses, messages.ulysses_size);
  }
  return route(whole, ulysses, messages);
}

void MessageRouter::connect(const Group& whole, const Group& ulysses, int ulysses_size) {
  const at::Tensor bytes = at::zeros({2, 1}, at::device(device_).dtype(at::kByte));
  // NCCL connects in a group's first operation, which all ranks must join.
  for (const Group& group : {whole, ulysses}) {
    if (!group) continue;
    std::vector<at::Tensor> tensors{bytes};
    detail::name_failure("connecting", [&] { group->allreduce(tensors)->wait(); });
  }
  if (ulysses_size == 0) return;
  // It allocates a peer's buffers at its first message. Documents can put that off until PyTorch
  // holds all memory.
  const int rank = whole->getRank();
  Messages greetings;
  for (int peer = 0; peer < whole->getSize(); ++peer) {
    const bool shares_group = peer / ulysses_size == rank / ulysses_size;
    const bool shares_ring = peer % ulysses_size == rank % ulysses_size;
    if (shares_group == shares_ring) continue;
    greetings.sends.push_back({peer, bytes[0], "a greeting"});
    greetings.receives.push_back({peer, bytes[1], "a greeting"});
  }
  route(whole, ulysses, greetings)->wait();
}

std::unique_ptr<Transfer> MessageRouter::route(const Group& whole, const Group& ulysses,
                                               const Messages& messages) {
  if (!ulysses) return start_in(whole, messages);
  const int size = ulysses->getSize();
  Messages within;
  Messages across;
  for (const auto list : {&Messages::sends, &Messages::receives}) {
    for (Message message : messages.*list) {
      const bool is_within = message.peer / size == whole->getRank() / size;
      if (is_within) message.peer %= size;
      ((is_within ? within : across).*list).push_back(std::move(message));
    }
  }
  auto both = std::make_unique<TransferPair>();
  both->within = start_in(ulysses, within);
  // One after the other, or they would take twice the multiprocessors that the kernels leave. The
  // current stream must not wait for that.
  c10::OptionalStreamGuard aside;
  if (!goes_through_host(whole) && !within.empty() && !across.empty()) {
    if (!between_groups_) {
      between_groups_ =
          c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
    }
    aside.reset_stream(*between_groups_);
    both->within->wait();
  }
  try {
    both->across = start_in(whole, across);
  } catch (const std::exception&) {
    // The caller frees its buffers now.
    aside.reset();
    both->within->wait();
    throw;
  }
  return both;
}

std::unique_ptr<Transfer> MessageRouter::start_in(const Group& group,
                                                  const Messages& messages) const {
  const c10::intrusive_ptr<c10d::Backend> backend = group->getBackend(device_.type());
  if (goes_through_host(group)) return std::make_unique<detail::HostTransfer>(*backend, messages);
  return std::make_unique<detail::GroupedTransfer>(*backend, messages);
}

bool MessageRouter::goes_through_host(const Group& group) const {
  return device_.is_cpu() || group->getBackend(device_.type())->getBackendName() == "gloo";
}

}  // namespace seqweave::comm
