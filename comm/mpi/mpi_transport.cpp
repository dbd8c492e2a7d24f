#include "comm/mpi/mpi_transport.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "comm/nccl/channel.h"
#include "comm/operation.h"
#include "comm/stepwise_gather.h"
#include "comm/transport.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::comm {
namespace {

// MPI counts are ints, so larger transfers go in pieces.
constexpr int64_t kMaxPiece = int64_t{1} << 30;

// A rank that has failed may be agreeing while another still waits for its data.
constexpr int kTransferTag = 0;
constexpr int kGatherTag = 1;

void check(int status, const char* operation) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed in MPI: {}", operation, text.data());
}

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

MPI_Datatype summable_type(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return MPI_FLOAT;
    case at::kDouble:
      return MPI_DOUBLE;
    case at::kInt:
      return MPI_INT32_T;
    case at::kLong:
      return MPI_INT64_T;
    default:
      fail("all_reduce_sum takes floating-point, int32 and int64 tensors, got {}", tensor);
  }
}

/// Calls `post(address, count)` for pieces of a contiguous tensor.
template <class Post>
void for_each_piece(const at::Tensor& tensor, const Post& post) {
  const int64_t size = tensor.element_size();
  for (int64_t done = 0; done < tensor.numel(); done += kMaxPiece / size) {
    post(static_cast<std::byte*>(tensor.data_ptr()) + done * size,
         static_cast<int>(std::min(kMaxPiece / size, tensor.numel() - done)));
  }
}

using Requests = std::vector<MPI_Request>;

MPI_Request* add(Requests& requests) {
  return &requests.emplace_back(MPI_REQUEST_NULL);
}

/// MPI itself does not notice a rank that has stopped. A failure of NCCL ends the wait early.
bool complete_in_time(Requests& requests, double seconds, const char* operation,
                      const nccl::Supervisor* supervisor = nullptr) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (;;) {
    int done = 0;
    check(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        operation);
    if (done != 0) return true;
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (supervisor != nullptr && supervisor->has_failed()) return false;
    std::this_thread::yield();
  }
}

/// Splitting blocks without a deadline, so the ranks meet first.
void meet(MPI_Comm parent, double seconds) {
  Requests requests;
  check(MPI_Ibarrier(parent, add(requests)), "making the mesh");
  require(complete_in_time(requests, seconds, "making the mesh"),
          "this rank waited {} s for the others in making the mesh; one of them has stopped, or "
          "makes other calls (timeout_seconds sets the wait)",
          seconds);
}

class MpiTransport final : public detail::Transport, detail::DataChannel {
 public:
  MpiTransport(MPI_Comm parent, int colour, MpiGroupOptions options)
      : options_(std::move(options)) {
    meet(parent, options_.timeout_seconds);
    check(MPI_Comm_split(parent, colour, 0, &communicator_), "splitting the communicator");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    if (!timed_out_ && mpi_is_running()) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  const char* operation) override {
    // In a buffer of our own, which can outlive the call if that times out.
    const auto buffer = std::make_shared<std::vector<std::byte>>(all.size());
    // Open MPI's non-blocking all-gather sends to every rank, however many there are.
    if (size_ > kMostRanksForDirectGather) {
      gather_stepwise(rank_, size_, own, all, *buffer, [&](const GatherStep& step) {
        run(operation, buffer, [&](Requests& requests) {
          const auto bytes = static_cast<int>(step.bytes);
          check(MPI_Irecv(buffer->data() + step.offset, bytes, MPI_BYTE, step.from, kGatherTag,
                          communicator_, add(requests)),
                operation);
          return MPI_Isend(buffer->data(), bytes, MPI_BYTE, step.to, kGatherTag, communicator_,
                           add(requests));
        });
      });
      return;
    }
    std::ranges::copy(own, buffer->begin() + rank_ * std::ssize(own));
    run(operation, buffer, [&](Requests& requests) {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, buffer->data(), static_cast<int>(own.size()),
                            MPI_BYTE, communicator_, add(requests));
    });
    std::ranges::copy(*buffer, all.begin());
  }

  detail::DataChannel& channel(c10::Device device) override {
    if (device.is_cpu()) return *this;
    require(device == options_.device, "the tensors are on {}, but the mesh was made for {}",
            device.str(), options_.device.str());
    if (!nccl_) {
      nccl_ = nccl::connect(
          *this, {.group = options_.name, .device = device, .supervisor = options_.supervisor});
    }
    return *nccl_;
  }

 private:
  void all_reduce_sum(const at::Tensor& tensor) override {
    MPI_Datatype type = summable_type(tensor);
    for_each_piece(tensor, [&](void* piece, int count) {
      run("all_reduce_sum", std::make_shared<at::Tensor>(tensor), [&](Requests& requests) {
        return MPI_Iallreduce(MPI_IN_PLACE, piece, count, type, MPI_SUM, communicator_,
                              add(requests));
      });
    });
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    const auto size = static_cast<int>(tensor.element_size());
    for_each_piece(tensor, [&](void* piece, int count) {
      run("broadcast", std::make_shared<at::Tensor>(tensor), [&](Requests& requests) {
        return MPI_Ibcast(piece, count * size, MPI_BYTE, root, communicator_, add(requests));
      });
    });
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override {
    start({.sends = detail::to_each_rank(input, input_counts),
           .receives = detail::to_each_rank(output, output_counts)})
        ->wait();
  }

  class PostedMessages final : public detail::Transfer {
   public:
    PostedMessages(MpiTransport& transport, const detail::Messages& messages)
        : transport_(transport), messages_(std::make_shared<detail::Messages>(messages)) {
      post(MPI_Irecv, messages.receives);
      post(MPI_Isend, messages.sends);
    }

    void wait() override {
      if (requests_.empty()) return;
      transport_.finish(messages_->name().c_str(), requests_, messages_);
      requests_.clear();
    }

   private:
    template <class Post>
    void post(Post post_one, const std::vector<detail::Message>& messages) {
      for (const detail::Message& message : messages) {
        const auto size = static_cast<int>(message.tensor.element_size());
        for_each_piece(message.tensor, [&](void* piece, int count) {
          check(post_one(piece, count * size, MPI_BYTE, message.peer, kTransferTag,
                         transport_.communicator_, add(requests_)),
                "a transfer");
        });
      }
    }

    MpiTransport& transport_;
    std::shared_ptr<detail::Messages> messages_;
    Requests requests_;
  };

  std::unique_ptr<detail::Transfer> start(const detail::Messages& messages) override {
    check_usable("a transfer");
    return std::make_unique<PostedMessages>(*this, messages);
  }

  void check_usable(const char* operation) const {
    if (options_.supervisor) options_.supervisor->raise_if_failed();
    require(!timed_out_, "the {} group cannot be used after a timeout", options_.name);
    require(mpi_is_running(), "{} was called after MPI_Finalize", operation);
  }

  template <class Post>
  void run(const char* operation, std::shared_ptr<void> buffers, const Post& post) {
    check_usable(operation);
    Requests requests;
    check(post(requests), operation);
    finish(operation, requests, std::move(buffers));
  }

  void finish(const char* operation, Requests& requests, std::shared_ptr<void> buffers) {
    if (complete_in_time(requests, options_.timeout_seconds, operation,
                         options_.supervisor.get())) {
      return;
    }
    // Collectives cannot be cancelled, so MPI may write to the buffers at any later time.
    timed_out_ = true;
    static_cast<void>(new std::shared_ptr<void>(std::move(buffers)));
    const std::string error =
        Operation{options_.name, rank_, operation}.timed_out(options_.timeout_seconds);
    // A transfer may be waiting for the same rank.
    if (options_.supervisor) options_.supervisor->give_up(error);
    throw Error(error);
  }

  MpiGroupOptions options_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool timed_out_ = false;

  std::unique_ptr<detail::DataChannel> nccl_;
};

}  // namespace

void check_mpi_usable(MPI_Comm communicator, c10::Device device) {
  require(mpi_is_running(), "call MPI_Init_thread before making a mesh");
  require(communicator != MPI_COMM_NULL, "a mesh cannot be made from MPI_COMM_NULL");
  int level = 0;
  MPI_Query_thread(&level);
  require(device.is_cpu() || level >= MPI_THREAD_SERIALIZED,
          "on a GPU, backward calls MPI from autograd's thread: start MPI with MPI_Init_thread and "
          "MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE");
}

Communicator split_mpi(MPI_Comm parent, int colour, const MpiGroupOptions& options) {
  return Communicator(std::make_shared<MpiTransport>(parent, colour, options));
}

}  // namespace seqweave::comm
