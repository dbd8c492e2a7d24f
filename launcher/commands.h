// The program's commands. Each returns the exit status, or throws.
#pragma once

#include "launcher/report.h"
#include "seqweave/config.h"

namespace seqweave {
class Mesh;
}

namespace seqweave::launcher {

int train(const Config& config, const Mesh& mesh, const Report& report);
int check(const Config& config, const Mesh& mesh, const Report& report);
int bench(const Config& config, const Mesh& mesh, const Report& report);
int plan(const Config& config, int ranks, const Report& report);
int draw_layout(const Config& config, const Report& report);

}  // namespace seqweave::launcher
