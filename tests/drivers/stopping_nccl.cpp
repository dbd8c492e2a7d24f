// Preloaded, it stops its process at the STOP_AT_CALL-th call of the NCCL function STOP_IN, and
// prints "fault" first.
#include <dlfcn.h>
#include <nccl.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

template <class Function, class... Arguments>
ncclResult_t forward(Function* /*own*/, const std::string& name, Arguments... arguments) {
  static int calls = 0;
  const char* function = std::getenv("STOP_IN");
  const char* call = std::getenv("STOP_AT_CALL");
  if (function != nullptr && call != nullptr && name == function && ++calls == std::stoi(call)) {
    // NCCL's own thread may still be passing on the messages before.
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    std::puts("fault");
    std::fflush(stdout);
    std::raise(SIGSTOP);
  }
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name.c_str()))(arguments...);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): as in nccl.h.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return forward(ncclCommInitRankConfig, __func__, comm, nranks, commId, rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return forward(ncclCommSplit, __func__, comm, color, key, newcomm, config);
}

ncclResult_t ncclGroupEnd() {
  return forward(ncclGroupEnd, __func__);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return forward(ncclAllReduce, __func__, sendbuff, recvbuff, count, datatype, op, comm, stream);
}
