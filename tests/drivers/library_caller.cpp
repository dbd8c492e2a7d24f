// library_caller CONFIG ROUNDS: ranks of one node that use only the public headers, and have no
// watchdog of their own. Each round makes a mesh on a GPU, takes some steps and destroys the mesh.
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDAFunctions.h>
#include <mpi.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "seqweave/distributed_attention.h"
#include "seqweave/error.h"

namespace {

void take_steps(const seqweave::Mesh& mesh) {
  seqweave::DistributedAttention layer(mesh, {.num_heads = 8});
  const at::Tensor x = at::ones({1, 16, 8, 64}, at::device(mesh.device()).dtype(at::kBFloat16));
  for (int step = 0; step < 3; ++step) {
    const at::Tensor mean = layer->forward(x, x, x).mean(at::kFloat);
    mesh.sequence().all_reduce_sum(mean);
    if (mean.item<double>() != mesh.sequence().size()) throw std::logic_error("a wrong sum");
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): any other error should fail the test.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  // NCCL lets ranks share a GPU only if it takes them for different hosts.
  setenv("NCCL_HOSTID", ("rank" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  try {
    const auto config = seqweave::Config::load(argv[1]);
    for (int round = 0; round < std::stoi(argv[2]); ++round) {
      take_steps(seqweave::Mesh::from_mpi(MPI_COMM_WORLD, config, {c10::kCUDA, 0}));
    }
  } catch (const seqweave::Error& error) {
    c10::cuda::device_synchronize();  // It returns only if the transfers have been aborted.
    std::cerr << std::string("caught: ") + error.what() + "\n";
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
