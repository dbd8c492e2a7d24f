#include "benchmarks/simulated_link/link.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <utility>

#include "benchmarks/simulated_link/kernels.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::simulated {
namespace {

struct Arrival final : detail::Transfer {
  void wait() override { done.block(c10::cuda::getCurrentCUDAStream()); }

  at::cuda::CUDAEvent done;
};

int64_t bytes_of(const std::vector<detail::Message>& messages) {
  size_t bytes = 0;
  for (const detail::Message& message : messages) bytes += message.tensor.nbytes();
  return static_cast<int64_t>(bytes);
}

}  // namespace

Link::Link(int rank, int size, double bytes_per_second, Peers peers)
    : rank_(rank), size_(size), bytes_per_second_(bytes_per_second), peers_(std::move(peers)) {}

void Link::all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                      const char* /*operation*/) {
  for (auto next = all.begin(); next != all.end();) next = std::ranges::copy(own, next).out;
}

void Link::all_reduce_sum(const at::Tensor& /*tensor*/) {
  fail("the simulated link has no all_reduce_sum");
}

void Link::broadcast(const at::Tensor& /*tensor*/, int /*root*/) {
  fail("the simulated link has no broadcast");
}

void Link::all_to_all(const at::Tensor& output, const at::Tensor& input,
                      at::IntArrayRef output_counts, at::IntArrayRef input_counts) {
  const Tensors to = output.split_with_sizes(output_counts);
  const Tensors from = input.split_with_sizes(input_counts);
  to[rank_].copy_(from[rank_]);
  detail::Messages messages;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    messages.sends.push_back({peer, from[peer], "an all_to_all"});
    messages.receives.push_back({peer, to[peer], "an all_to_all"});
  }
  start(messages)->wait();
}

const at::Tensor& Link::source_of(const detail::Message& message) {
  const int nth = received_[{message.content, message.peer}]++;
  at::Tensor& source = sources_[{message.content, message.peer, nth}];
  if (!source.defined()) {
    void* memory = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&memory, message.tensor.nbytes()));
    source = at::from_blob(memory, message.tensor.sizes(), cudaFree, message.tensor.options());
    peers_({message.peer, source, message.content}, nth);
  }
  require(source.sizes() == message.tensor.sizes(), "a link must carry one kind of call");
  return source;
}

std::unique_ptr<detail::Transfer> Link::start(const detail::Messages& messages) {
  auto arrival = std::make_unique<Arrival>();
  const int64_t bytes = std::max(bytes_of(messages.sends), bytes_of(messages.receives));
  if (bytes == 0) return arrival;
  require(messages.receives.size() <= Copies::kMost, "too many messages for the simulated link");
  Copies copies{};
  for (const detail::Message& message : messages.receives) {
    copies.at[copies.count++] = {.to = message.tensor.data_ptr(),
                                 .from = source_of(message).const_data_ptr(),
                                 .bytes = static_cast<int64_t>(message.tensor.nbytes())};
  }
  at::cuda::CUDAEvent ready;
  ready.record();
  ready.block(stream_);
  C10_CUDA_CHECK(occupy_link(copies, static_cast<double>(bytes) / bytes_per_second_, stream_));
  arrival->done.record(stream_);
  return arrival;
}

}  // namespace seqweave::simulated
