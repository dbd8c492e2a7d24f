#pragma once

#include "seqweave/mesh.h"

namespace seqweave::detail {

struct MeshAccess {
  /// A mesh over groups that the caller has made.
  static Mesh from_groups(const Communicator& sequence, const Communicator& model,
                          const Communicator& data, const Communicator& replicas) {
    Mesh mesh;
    mesh.sequence_ = sequence;
    mesh.model_ = model;
    mesh.data_ = data;
    mesh.replicas_ = replicas;
    return mesh;
  }

  /// The same groups for tensors on another device, which their transports must be able to carry.
  static Mesh on_device(Mesh mesh, c10::Device device) {
    mesh.device_ = device;
    return mesh;
  }
};

}  // namespace seqweave::detail
