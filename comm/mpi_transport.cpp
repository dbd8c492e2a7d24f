#include "comm/mpi_transport.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>
#include <vector>

#include "comm/transport.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::comm {
namespace {

// MPI counts are ints, so larger transfers go in pieces.
constexpr int64_t kMaxPiece = int64_t{1} << 30;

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

/// Calls `post(address, count)` for pieces of the elements [first, first + count) of a flat tensor.
template <class Post>
void for_each_piece(const at::Tensor& tensor, int64_t first, int64_t count, const Post& post) {
  const int64_t size = tensor.element_size();
  for (int64_t done = 0; done < count; done += kMaxPiece / size) {
    post(static_cast<std::byte*>(tensor.data_ptr()) + (first + done) * size,
         static_cast<int>(std::min(kMaxPiece / size, count - done)));
  }
}

class MpiTransport final : public detail::Transport, detail::DataChannel {
 public:
  MpiTransport(MPI_Comm parent, int colour, MpiGroupOptions options)
      : options_(std::move(options)) {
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

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    // In a buffer of our own, which can outlive the call if that times out.
    const auto buffer = std::make_shared<std::vector<std::byte>>(all.size());
    std::ranges::copy(own, buffer->begin() + rank_ * std::ssize(own));
    run("a host exchange", buffer, [&] {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, buffer->data(), static_cast<int>(own.size()),
                            MPI_BYTE, communicator_, new_request());
    });
    std::ranges::copy(*buffer, all.begin());
  }

  detail::DataChannel& channel(c10::Device device) override {
    if (device.is_cpu()) return *this;
    require(device == options_.device, "the tensors are on {}, but the mesh was made for {}",
            device.str(), options_.device.str());
    if (!nccl_) {
      nccl_ = detail::connect_nccl(*this, device,
                                   std::chrono::ceil<std::chrono::milliseconds>(timeout()));
    }
    return *nccl_;
  }

 private:
  void all_reduce_sum(const at::Tensor& tensor) override {
    MPI_Datatype type = summable_type(tensor);
    for_each_piece(tensor, 0, tensor.numel(), [&](void* piece, int count) {
      run("all_reduce_sum", std::make_shared<at::Tensor>(tensor), [&] {
        return MPI_Iallreduce(MPI_IN_PLACE, piece, count, type, MPI_SUM, communicator_,
                              new_request());
      });
    });
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    const auto size = static_cast<int>(tensor.element_size());
    for_each_piece(tensor, 0, tensor.numel(), [&](void* piece, int count) {
      run("broadcast", std::make_shared<at::Tensor>(tensor), [&] {
        return MPI_Ibcast(piece, count * size, MPI_BYTE, root, communicator_, new_request());
      });
    });
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_counts,
                  at::IntArrayRef input_counts) override {
    const auto size = static_cast<int>(input.element_size());
    const auto post_all = [&](auto post, const at::Tensor& tensor, at::IntArrayRef counts) {
      int64_t first = 0;
      for (int peer = 0; peer < size_; first += counts[peer++]) {
        for_each_piece(tensor, first, counts[peer], [&](void* piece, int count) {
          check(post(piece, count * size, MPI_BYTE, peer, 0, communicator_, new_request()),
                "all_to_all");
        });
      }
    };
    run("all_to_all", std::make_shared<Tensors>(Tensors{output, input}), [&] {
      post_all(MPI_Irecv, output, output_counts);
      post_all(MPI_Isend, input, input_counts);
      return MPI_SUCCESS;
    });
  }

  [[nodiscard]] std::chrono::duration<double> timeout() const {
    return std::chrono::duration<double>(options_.timeout_seconds);
  }

  MPI_Request* new_request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  /// Posts requests and waits for them, with a deadline: MPI does not notice a stopped rank.
  template <class Post>
  void run(const char* operation, std::shared_ptr<void> buffers, const Post& post) {
    require(!timed_out_, "the {} group cannot be used after a timeout", options_.name);
    require(mpi_is_running(), "{} was called after MPI_Finalize", operation);
    requests_.clear();
    check(post(), operation);
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                        MPI_STATUSES_IGNORE),
            operation);
      if (done != 0) return;
      if (std::chrono::steady_clock::now() - start > timeout()) break;
      std::this_thread::yield();
    }
    // Collectives cannot be cancelled, so MPI may write to the buffers at any later time.
    timed_out_ = true;
    static_cast<void>(new std::shared_ptr<void>(std::move(buffers)));
    fail(
        "rank {} of the {} group waited {} s for the others in {}; one of them has stopped, or "
        "makes other calls (timeout_seconds sets the wait)",
        rank_, options_.name, options_.timeout_seconds, operation);
  }

  MpiGroupOptions options_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool timed_out_ = false;
  std::vector<MPI_Request> requests_;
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
