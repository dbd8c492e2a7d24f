// step_peak CONFIG...: trains by each config, and prints the busiest rank's peak of tensor bytes
// beside what is calculated for this device. The attention type "like_hopper" computes nothing.
#include <ATen/Context.h>

#include <span>

#include "launcher/commands/commands.h"
#include "launcher/commands/step_memory.h"
#include "launcher/commands/workload.h"
#include "launcher/runtime/job.h"
#include "tests/support/like_hopper.h"
#include "tests/support/peak_bytes.h"

namespace seqweave::launcher {
namespace {

int measure(const Config& config, const Mesh& mesh, const Communicator& everyone) {
  const Report report(everyone.rank() == 0, /*json=*/true);
  const int64_t own = test::peak_bytes_of(
      mesh.device(), [&] { train(config, mesh, everyone, /*resume=*/false, report); });
  const StepMemory memory = step_memory(config, split_of(config, mesh), mesh.device().type());
  report.record({{"measured", largest_over_mesh(mesh, static_cast<double>(own))},
                 {"calculated", memory.peak.total()},
                 {"least", memory.least}});
  return 0;
}

}  // namespace
}  // namespace seqweave::launcher

int main(int argc, char** argv) {
  using namespace seqweave;
  const launcher::Job job;
  return job.run([&] {
    at::globalContext().setUserEnabledMkldnn(false);  // Its scratch memory depends on the CPU.
    experimental::register_backend("like_hopper", std::make_shared<test::LikeHopper>());
    for (const char* file : std::span(argv, argc).subspan(1)) {
      const Config config = Config::load(file);
      static_cast<void>(job.with_mesh(config, std::bind_front(launcher::measure, config)));
    }
    return 0;
  });
}
