// Stands in for api.cpp in a build without NCCL.
#include "comm/nccl/api.h"
#include "support/check.h"

namespace seqweave::comm::nccl {

std::shared_ptr<Api> open_api(c10::Device device) {
  fail("tensors on {} need NCCL, but Seqweave was built without it", device.str());
}

}  // namespace seqweave::comm::nccl
