// What moves a Communicator's data. The Communicator has checked the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>

namespace seqweave::detail {

class DataChannel {
 public:
  virtual ~DataChannel() = default;

  virtual void all_reduce_sum(const at::Tensor& tensor) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  /// The tensors are flat.
  virtual void all_to_all(const at::Tensor& output, const at::Tensor& input,
                          at::IntArrayRef output_counts, at::IntArrayRef input_counts) = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// The host channel.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;
  /// The channel for tensors on a device. Collective: the first use may have to connect it.
  virtual DataChannel& channel(c10::Device device) = 0;
};

/// Connects NCCL between the ranks of `host`, which it uses only during this call.
std::unique_ptr<DataChannel> connect_nccl(Transport& host, c10::Device device,
                                          std::chrono::milliseconds timeout);

}  // namespace seqweave::detail
