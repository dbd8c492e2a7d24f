#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/nccl/api.h"
#include "comm/nccl/supervisor.h"
#include "comm/transport.h"

namespace seqweave::comm::nccl {

struct ChannelOptions {
  std::string group;  ///< Its name in errors.
  c10::Device device;
  std::shared_ptr<Supervisor> supervisor;
  std::function<std::shared_ptr<Api>(c10::Device)> open = open_api;
};

/// Connects NCCL between the ranks of `host`, which it uses only during this call.
std::unique_ptr<detail::DataChannel> connect(detail::Transport& host,
                                             const ChannelOptions& options);

}  // namespace seqweave::comm::nccl
