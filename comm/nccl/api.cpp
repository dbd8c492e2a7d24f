#include "comm/nccl/api.h"

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>
#include <nccl.h>

#include <bit>
#include <utility>

#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::comm::nccl {
namespace {

/// NCCL is not linked, so that a process never has a second one beside PyTorch's.
void* find(const char* name) {
  static void* const library = [] {
    if (dlsym(RTLD_DEFAULT, "ncclGetVersion") != nullptr) return RTLD_DEFAULT;
    void* opened = dlopen("libnccl.so.2", RTLD_NOW);
    require(opened != nullptr,
            "this PyTorch has loaded no NCCL that others can call; put libnccl.so.2 on "
            "LD_LIBRARY_PATH");
    return opened;
  }();
  void* function = dlsym(library, name);
  require(function != nullptr, "this NCCL has no {}; Seqweave needs 2.18 or later", name);
  return function;
}

struct Functions {
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SEQWEAVE_FIND(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  SEQWEAVE_FIND(ncclAllReduce);
  SEQWEAVE_FIND(ncclBroadcast);
  SEQWEAVE_FIND(ncclCommAbort);
  SEQWEAVE_FIND(ncclCommDestroy);
  SEQWEAVE_FIND(ncclCommGetAsyncError);
  SEQWEAVE_FIND(ncclCommInitRankConfig);
  SEQWEAVE_FIND(ncclCommSplit);
  SEQWEAVE_FIND(ncclGetErrorString);
  SEQWEAVE_FIND(ncclGetLastError);
  SEQWEAVE_FIND(ncclGetUniqueId);
  SEQWEAVE_FIND(ncclGroupEnd);
  SEQWEAVE_FIND(ncclGroupStart);
  SEQWEAVE_FIND(ncclRecv);
  SEQWEAVE_FIND(ncclSend);
#undef SEQWEAVE_FIND
};

ncclDataType_t summable_type(const at::Tensor& tensor) {
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kFloat:
      return ncclFloat32;
    case at::kDouble:
      return ncclFloat64;
    case at::kInt:
      return ncclInt32;
    case at::kLong:
      return ncclInt64;
    case at::kChar:
      return ncclInt8;
    case at::kByte:
    case at::kBool:
      return ncclUint8;
    default:
      fail("NCCL cannot sum {}", tensor);
  }
}

class StreamEvent final : public Event {
 public:
  explicit StreamEvent(c10::cuda::CUDAStream stream) : device_(stream.device_index()) {
    const c10::cuda::CUDAGuard guard(device_);
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    C10_CUDA_CHECK(cudaEventRecord(event_, stream));
  }

  StreamEvent(const StreamEvent&) = delete;
  StreamEvent& operator=(const StreamEvent&) = delete;
  ~StreamEvent() override { cudaEventDestroy(event_); }

  void block(c10::cuda::CUDAStream stream) const {
    const c10::cuda::CUDAGuard guard(device_);
    C10_CUDA_CHECK(cudaStreamWaitEvent(stream, event_));
  }

  void block_current_stream() override { block(c10::cuda::getCurrentCUDAStream(device_)); }

  // After an error of CUDA's nothing is left to wait for, and the caller's next call reports it.
  [[nodiscard]] bool is_reached() const override {
    const c10::cuda::CUDAGuard guard(device_);
    const c10::cuda::CUDAStreamCaptureModeGuard beside_a_capture(cudaStreamCaptureModeRelaxed);
    if (cudaEventQuery(event_) != cudaErrorNotReady) return true;
    static_cast<void>(cudaGetLastError());
    return false;
  }

 private:
  c10::DeviceIndex device_;
  cudaEvent_t event_ = nullptr;
};

class LoadedApi final : public Api {
 public:
  // The priority gives a transfer the next free multiprocessor, ahead of a kernel's waiting blocks.
  explicit LoadedApi(c10::DeviceIndex device)
      : device_(device), stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device)) {}

  Id new_id() override {
    ncclUniqueId id{};
    call(nccl_.ncclGetUniqueId, &id);
    return std::bit_cast<Id>(id);
  }

  void join(Handle* made, const Id& id, int size, int rank) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call(nccl_.ncclCommInitRankConfig, made, size, std::bit_cast<ncclUniqueId>(id), rank, &config);
  }

  void split(Handle* made, Handle parent, int colour, int most_blocks) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // Otherwise NCCL would start a thread for each transfer.
    config.blocking = 1;
    config.maxCTAs = most_blocks;
    call(nccl_.ncclCommSplit, parent, colour, /*key=*/0, made, &config);
  }

  // One group is one kernel, which cannot deadlock on the order of its messages.
  void exchange(Handle handle, const detail::Messages& messages) override {
    const c10::cuda::CUDAGuard guard(device_);
    const auto post = [&](auto function, const std::vector<detail::Message>& list) {
      for (const auto& [peer, tensor, content] : list) {
        check(function(tensor.data_ptr(), tensor.nbytes(), ncclUint8, peer, handle, stream_));
      }
    };
    check(nccl_.ncclGroupStart());
    try {
      post(nccl_.ncclSend, messages.sends);
      post(nccl_.ncclRecv, messages.receives);
    } catch (...) {
      nccl_.ncclGroupEnd();  // It would take in this thread's later calls.
      throw;
    }
    check(nccl_.ncclGroupEnd());
  }

  void all_reduce_sum(Handle handle, const at::Tensor& tensor) override {
    call(nccl_.ncclAllReduce, tensor.data_ptr(), tensor.data_ptr(),
         tensor.numel() * (tensor.is_complex() ? 2 : 1), summable_type(tensor),
         tensor.scalar_type() == at::kBool ? ncclMax : ncclSum, handle, stream_);
  }

  void broadcast(Handle handle, const at::Tensor& tensor, int root) override {
    call(nccl_.ncclBroadcast, tensor.data_ptr(), tensor.data_ptr(), tensor.nbytes(), ncclUint8,
         root, handle, stream_);
  }

  bool is_ready(Handle handle) override {
    ncclResult_t state = ncclSuccess;
    check(nccl_.ncclCommGetAsyncError(handle, &state));
    check(state);
    return state == ncclSuccess;
  }

  void destroy(Handle handle) override { close(nccl_.ncclCommDestroy, handle); }
  void abort(Handle handle) override { close(nccl_.ncclCommAbort, handle); }

  bool is_capturing() override {
    const c10::cuda::CUDAGuard guard(device_);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

  void follow_current_stream() override {
    StreamEvent(c10::cuda::getCurrentCUDAStream(device_)).block(stream_);
  }

  std::shared_ptr<Event> record() override { return std::make_shared<StreamEvent>(stream_); }

 private:
  void check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return;
    const std::string_view detail = nccl_.ncclGetLastError(nullptr);
    fail<CallError>("NCCL reports: {}{}{}", nccl_.ncclGetErrorString(result),
                    detail.empty() ? "" : ": ", detail);
  }

  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    const c10::cuda::CUDAGuard guard(device_);
    check(function(arguments...));
  }

  /// On a new thread NCCL would restore device 0 afterwards, and so make a context there.
  void close(ncclResult_t (*function)(Handle), Handle handle) const {
    if (cudaSetDevice(device_) == cudaSuccess) function(handle);
  }

  Functions nccl_;
  c10::DeviceIndex device_;
  c10::cuda::CUDAStream stream_;
};

}  // namespace

std::shared_ptr<Api> open_api(c10::Device device) {
  require(device.is_cuda(), "NCCL cannot carry tensors on {}", device.str());
  return std::make_shared<LoadedApi>(device.index());
}

}  // namespace seqweave::comm::nccl
