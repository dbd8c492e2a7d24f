// What moves a Communicator's data. The Communicator has checked the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "seqweave/communicator.h"

namespace seqweave::detail {

/// A contiguous tensor that is not empty, on its way to or from another rank.
struct Message {
  int peer;
  at::Tensor tensor;
  const char* content;  ///< What it holds, for errors: "keys and values", say.
};

/// Two ranks list the messages between them in the same order.
struct Messages {
  std::vector<Message> sends;
  std::vector<Message> receives;
  /// Set alike on all ranks for a layer's messages. Each peer is then in this rank's Ulysses group,
  /// which is that many consecutive ranks, or has the same place in another.
  int ulysses_size = 0;

  [[nodiscard]] bool empty() const { return sends.empty() && receives.empty(); }
  /// For errors. There must be a message.
  [[nodiscard]] std::string name() const {
    return std::string("the transfer of ") + (receives.empty() ? sends : receives).front().content;
  }
};

/// One side of an all-to-all of flat tensors.
inline std::vector<Message> to_each_rank(const at::Tensor& tensor, at::IntArrayRef counts) {
  std::vector<Message> messages;
  int peer = 0;
  for (const at::Tensor& part : tensor.split_with_sizes(counts)) {
    if (part.numel() > 0) messages.push_back({peer, part, "an all_to_all"});
    ++peer;
  }
  return messages;
}

/// Messages in flight. Their tensors must be kept until `wait` has been called on the stream that
/// started them.
class Transfer {
 public:
  virtual ~Transfer() = default;

  /// On a GPU the current stream waits, not the host; several streams may do so.
  virtual void wait() = 0;
};

class DataChannel {
 public:
  virtual ~DataChannel() = default;

  virtual void all_reduce_sum(const at::Tensor& tensor) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  /// The tensors are flat.
  virtual void all_to_all(const at::Tensor& output, const at::Tensor& input,
                          at::IntArrayRef output_counts, at::IntArrayRef input_counts) = 0;
  /// Starts after what the current stream holds, and runs beside what follows. Every rank calls it,
  /// even with no messages.
  virtual std::unique_ptr<Transfer> start(const Messages& messages) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// The host channel. A timeout names the operation.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                          const char* operation) = 0;
  /// The channel for tensors on a device. Collective: the first use may have to connect it.
  virtual DataChannel& channel(c10::Device device) = 0;

  /// Runs before each agreement, to report a failed backward pass that other ranks still wait for.
  std::function<void()> catch_up;
};

}  // namespace seqweave::detail
