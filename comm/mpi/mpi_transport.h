#pragma once

#include <mpi.h>

#include <memory>
#include <string>

#include "seqweave/communicator.h"

namespace seqweave::comm {

namespace nccl {
class Supervisor;
}

struct MpiGroupOptions {
  std::string name;  ///< For messages: "sequence", say.
  c10::Device device;
  double timeout_seconds;
  /// Needed with a GPU. The groups of a mesh share one.
  std::shared_ptr<nccl::Supervisor> supervisor{};
};

/// Throws unless MPI is running, with a thread level that suffices for the device.
void check_mpi_usable(MPI_Comm communicator, c10::Device device);

/// The ranks of `parent` that pass the same colour, on a communicator of their own. Collective.
Communicator split_mpi(MPI_Comm parent, int colour, const MpiGroupOptions& options);

}  // namespace seqweave::comm
