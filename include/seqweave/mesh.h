#pragma once

#ifdef SEQWEAVE_WITH_MPI
#include <mpi.h>
#endif

#include <c10/core/Device.h>

#include "seqweave/communicator.h"
#include "seqweave/config.h"

namespace seqweave {

namespace detail {
struct MeshAccess;
}

/// One rank's view of the data x sequence x model grid. Copies refer to the same groups.
///
/// The factories are collective. They duplicate the communicators they are given, and leave MPI's
/// start and end, the current device and the environment to the program. With a GPU, MPI must
/// provide MPI_THREAD_SERIALIZED or more, because autograd runs backward on a thread of its own.
class Mesh {
 public:
  /// A mesh of one rank.
  explicit Mesh(c10::Device device = c10::kCPU);

#ifdef SEQWEAVE_WITH_MPI
  /// Splits `parent` by the config's sizes. Model ranks vary fastest, then sequence, then data.
  static Mesh from_mpi(MPI_Comm parent, const Config& config, c10::Device device);

  /// Takes the caller's own sequence group and, if heads are also split for model parallelism, its
  /// model group. Data parallelism stays with the caller, and the config's parallel sizes are not
  /// read, apart from `ring_size`.
  static Mesh from_sequence_communicator(MPI_Comm sequence, const Config& config,
                                         c10::Device device, MPI_Comm model = MPI_COMM_NULL);
#endif

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const Communicator& sequence() const { return sequence_; }
  [[nodiscard]] const Communicator& model() const { return model_; }
  [[nodiscard]] const Communicator& data() const { return data_; }
  /// The ranks that hold the same weights as this one: data x sequence.
  [[nodiscard]] const Communicator& replicas() const { return replicas_; }
  /// The ring that `shard_batch` balances its shards for: the config's `ring_size`, or what
  /// `"auto"` gives for the config's model. Under `"auto"` each layer chooses by its own heads.
  [[nodiscard]] int ring_size() const { return ring_size_; }

 private:
  friend struct detail::MeshAccess;

  c10::Device device_;
  Communicator sequence_;
  Communicator model_;
  Communicator data_;
  Communicator replicas_;
  int ring_size_ = 1;
  bool ring_is_fixed_ = false;
};

}  // namespace seqweave
