// A transport that lets one process play one rank of many, on one GPU.
#pragma once

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAStream.h>

#include <functional>
#include <map>
#include <string>
#include <tuple>

#include "comm/transport.h"

namespace seqweave::simulated {

/// What a rank sends is dropped. What it receives is copied from the GPU's memory, by a kernel that
/// lasts as long as the larger of the two directions would on the link.
class Link final : public detail::Transport, detail::DataChannel {
 public:
  /// Fills the tensor with a peer's n-th message of that content since `rewind`.
  using Peers = std::function<void(const detail::Message& message, int nth)>;

  Link(int rank, int size, double bytes_per_second, Peers peers);

  /// Before each forward. Messages are generated once, outside PyTorch's allocator.
  void rewind() { received_.clear(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  /// Every peer agrees.
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  const char* operation) override;
  detail::DataChannel& channel(c10::Device /*device*/) override { return *this; }

 private:
  void all_reduce_sum(const at::Tensor& tensor) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override;
  std::unique_ptr<detail::Transfer> start(const detail::Messages& messages) override;

  const at::Tensor& source_of(const detail::Message& message);

  int rank_;
  int size_;
  double bytes_per_second_;
  Peers peers_;
  c10::cuda::CUDAStream stream_ = c10::cuda::getStreamFromPool(/*isHighPriority=*/true);
  std::map<std::pair<std::string, int>, int> received_;
  std::map<std::tuple<std::string, int, int>, at::Tensor> sources_;
};

}  // namespace seqweave::simulated
