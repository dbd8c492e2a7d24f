#pragma once

#include <functional>
#include <vector>

#include "seqweave/attention.h"
#include "seqweave/mesh.h"
#include "tests/mpi/reference.h"

/// Skips a test unless groups of this many ranks fill the job.
#define NEEDS_GROUPS_OF(size) \
  if (seqweave::test::world_size() % (size) != 0) GTEST_SKIP() << "needs groups of " << (size)

namespace seqweave::test {

/// A GPU if there is one.
c10::Device device();
bool is_hopper();
void set_device(c10::Device device);
int world_rank();
int world_size();

/// The ranks left over are data-parallel. Meshes are kept, because NCCL is slow to connect.
const Mesh& mesh(int sequence, int model = 1);
void close_meshes();

/// The (sequence, model) sizes that fit the job; with several ranks, those that exchange something.
std::vector<std::pair<int, int>> mesh_sizes();

/// Cases that need no second rank run only in the job of one.
class OneRank : public testing::Test {
 protected:
  void SetUp() override {
    if (world_size() > 1) GTEST_SKIP() << "runs with one rank";
  }
};

/// A copy on the device that collects a gradient.
at::Tensor leaf(const at::Tensor& tensor);

/// With its tensors on the device, and the bias a leaf.
AttentionOptions on_device(AttentionOptions options);

/// out, dq, dk, dv and dbias of a local attention, with new memory filled with NaN beforehand.
Tensors run_local(const LocalAttention& attention, const Case& problem);

struct Split {
  std::vector<int64_t> tokens{};  ///< Of each sequence rank; empty deals them evenly.
  bool sequence_first = false;
};

/// Runs this rank's part of the case through DistributedAttention and checks all results. The
/// case's batch is divided between the data-parallel groups. `call` replaces the case's options.
void check_distributed(const Mesh& on, const LocalAttention& attention, Case problem,
                       const Split& split = {}, const std::optional<AttentionOptions>& call = {});

}  // namespace seqweave::test
