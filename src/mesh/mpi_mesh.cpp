#include "comm/agreement.h"
#include "comm/mpi/mpi_transport.h"
#include "comm/nccl/supervisor.h"
#include "seqweave/mesh.h"
#include "src/mesh/mesh_shape.h"
#include "src/mesh/mesh_state.h"
#include "support/check.h"

namespace seqweave {
namespace {

/// Makes the groups of one mesh.
class Splitter {
 public:
  Splitter(const Config& config, c10::Device device)
      : device_(device), timeout_seconds_(config.timeout_seconds) {
    if (device.is_cpu()) return;
    supervisor_ = std::make_shared<Supervisor>(Supervisor::Seconds(timeout_seconds_));
  }

  Communicator operator()(MPI_Comm parent, int colour, const char* name) const {
    comm::check_mpi_usable(parent, device_);
    require<ConfigError>(timeout_seconds_ > 0, "timeout_seconds must be positive, got {}",
                         timeout_seconds_);
    return comm::split_mpi(parent, colour,
                           {.name = name,
                            .device = Mesh(device_).device(),
                            .timeout_seconds = timeout_seconds_,
                            .supervisor = supervisor_});
  }

 private:
  using Supervisor = comm::nccl::Supervisor;

  c10::Device device_;
  double timeout_seconds_;
  std::shared_ptr<Supervisor> supervisor_;
};

}  // namespace

Mesh Mesh::from_mpi(MPI_Comm parent, const Config& config, c10::Device device) {
  const Splitter split(config, device);
  const Communicator all = split(parent, 0, "whole");
  detail::MeshShape shape{};
  detail::RingChoice ring;
  comm::agree(all, "making the mesh", [&](comm::Proposal& proposal) {
    shape = detail::mesh_shape(config, all.size());
    ring = detail::ring_of(config, shape.sequence, shape.model);
    proposal.add("sequence_parallel_size", shape.sequence);
    proposal.add("model_parallel_size", shape.model);
    proposal.add("ring_size", ring.text());
    proposal.add("the device type", c10::DeviceTypeName(device.type(), /*lower_case=*/true));
  });

  const int rank = all.rank();
  const int model_rank = rank % shape.model;
  const int replica_ranks = shape.sequence * shape.model;
  MeshGroups groups;
  groups.model = split(parent, rank / shape.model, "model");
  groups.sequence = split(parent, rank / replica_ranks * shape.model + model_rank, "sequence");
  groups.data = split(parent, rank % replica_ranks, "data");
  // A group of its own costs NCCL buffers, so reuse one where the ranks are the same.
  if (shape.data == 1 || shape.sequence == 1) {
    groups.replicas = shape.data == 1 ? groups.sequence : groups.data;
  } else {
    groups.replicas = split(parent, model_rank, "data x sequence");
  }
  return detail::mesh_of({Mesh(device).device(), groups, ring});
}

Mesh Mesh::from_sequence_communicator(MPI_Comm sequence, const Config& config, c10::Device device,
                                      MPI_Comm model) {
  const Splitter split(config, device);
  MeshGroups groups{.sequence = split(sequence, 0, "sequence")};
  if (model != MPI_COMM_NULL) groups.model = split(model, 0, "model");
  return from_groups(groups, config, device);
}

}  // namespace seqweave
