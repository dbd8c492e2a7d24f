// All that a channel asks of NCCL and CUDA. Tests put a stand-in in its place.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <stdexcept>

#include "comm/transport.h"

struct ncclComm;  // NOLINT(readability-identifier-naming): NCCL's name.

namespace seqweave::comm::nccl {

using Handle = ncclComm*;
using Id = std::array<std::byte, 128>;

/// An error of NCCL's, after which a communicator can only be aborted.
struct CallError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A place in a stream.
class Event {
 public:
  virtual ~Event() = default;

  virtual void block_current_stream() = 0;
  /// Safe on any thread, even while another captures a graph.
  [[nodiscard]] virtual bool is_reached() const = 0;
};

/// NCCL on one stream of one device. Any thread may call it.
class Api {
 public:
  virtual ~Api() = default;

  [[nodiscard]] virtual Id new_id() = 0;

  // These may only begin their work: it is not on the stream until `is_ready` has said so. On a
  // communicator from `split` they block instead, which they do for long at a peer's first message.
  virtual void join(Handle* made, const Id& id, int size, int rank) = 0;
  /// Ranks keep their order. Another thread fills `made` later.
  virtual void split(Handle* made, Handle parent, int colour, int most_blocks) = 0;
  virtual void exchange(Handle handle, const detail::Messages& messages) = 0;
  virtual void all_reduce_sum(Handle handle, const at::Tensor& tensor) = 0;
  virtual void broadcast(Handle handle, const at::Tensor& tensor, int root) = 0;
  /// Also throws for work that has failed on the stream.
  [[nodiscard]] virtual bool is_ready(Handle handle) = 0;

  // These may wait for ever: for the GPU, for other ranks, or for a graph to be destroyed.
  virtual void destroy(Handle handle) = 0;
  virtual void abort(Handle handle) = 0;

  /// Whether the current stream is capturing a graph.
  [[nodiscard]] virtual bool is_capturing() = 0;
  /// Makes this stream wait for what the current one holds.
  virtual void follow_current_stream() = 0;
  [[nodiscard]] virtual std::shared_ptr<Event> record() = 0;
};

/// The NCCL that PyTorch has loaded, on a stream of high priority.
std::shared_ptr<Api> open_api(c10::Device device);

}  // namespace seqweave::comm::nccl
