#include "attention/backends/choice.h"

#include <c10/util/Exception.h>

#include <map>
#include <set>
#include <utility>

#include "attention/backends/aten/tiled.h"
#include "attention/backends/cuda/backends.h"
#include "attention/spec/derived.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

/// Empty if the candidate takes the call.
std::string refusal_of(const Candidate& candidate, const AttentionSpec& spec, Needs needs) {
  const Features& features = candidate.features;
  if (const auto missing = features.first_missing(spec)) {
    return fmt::format("{} {}", missing->value == "true" ? "is not" : "takes no", missing->name);
  }
  if (needs.ring && !features.has(kRing)) return "does not run in a ring";
  if (needs.lse_gradient && !features.has(kLseGradient)) {
    return "takes no lse_gradient: detach the log-sum-exp";
  }
  if (!holds_whole_sequences(spec) && !features.has(kParts)) return "takes only whole sequences";
  return candidate.backend->refusal(spec);
}

/// Other refusals follow from the call. This one costs speed that only a new build gives back.
void warn_of_missing_code(const Candidate& candidate, const std::string& refusal) {
  if (refusal != kNoCodeForGpu) return;
  TORCH_WARN_ONCE("Seqweave's ", candidate.name, " kernel ", refusal,
                  ", so a slower one runs. Build on a machine with this GPU, or add it to "
                  "SEQWEAVE_CUDA_ARCHITECTURES.");
}

const Candidate& forced(Kernel kernel, AttentionSpec spec, Needs needs) {
  const Candidate& candidate = built_in(kernel);
  require(kernel == Kernel::kTiled || spec.device.is_cuda(),
          "the {} kernel runs only on an NVIDIA GPU, but the tensors are on {}", candidate.name,
          spec.device.str());
  spec.options.kernel.reset();
  const std::string refusal = refusal_of(candidate, spec, needs);
  require(refusal.empty(), "the {} kernel was asked for, but it {}", candidate.name, refusal);
  return candidate;
}

}  // namespace

Candidate::Candidate(std::string label, std::shared_ptr<const Backend> code)
    : name(std::move(label)), backend(std::move(code)) {
  require(backend != nullptr, "attention '{}' was given a null backend", name);
  features = Features(backend->features());
}

const Candidate& built_in(Kernel kernel) {
  static const std::map<Kernel, Candidate> candidates = [] {
    std::map<Kernel, Candidate> all;
    for (const Kernel each : kKernels) {
      if (each == Kernel::kAuto) continue;
      all.try_emplace(each, std::string(kernel_name(each)),
                      each == Kernel::kTiled ? tiled_backend() : gpu_backend(each));
    }
    return all;
  }();
  const auto found = candidates.find(kernel);
  require(found != candidates.end(), "there is no kernel number {}", static_cast<int>(kernel));
  return found->second;
}

Features Backends::features() const {
  if (own_) return own_->features;
  std::set<std::string> names{"kernel"};
  for (const Kernel kernel : kKernels) {
    if (kernel == Kernel::kAuto) continue;
    const std::vector<std::string>& declared = built_in(kernel).features.names();
    names.insert(declared.begin(), declared.end());
  }
  return Features({names.begin(), names.end()});
}

const Candidate* Backends::kernel_against_ring(const AttentionOptions& options) const {
  const Kernel kernel = options.kernel.value_or(Kernel::kAuto);
  if (own_ || kernel == Kernel::kAuto || built_in(kernel).features.has(kRing)) return nullptr;
  return &built_in(kernel);
}

const Candidate& Backends::choose(const AttentionSpec& spec, Needs needs,
                                  std::vector<std::string>* passed_over) const {
  if (own_) {
    const std::string refusal = refusal_of(*own_, spec, needs);
    require(refusal.empty(), "{} attention {}", own_->name, refusal);
    return *own_;
  }
  if (const Kernel kernel = spec.options.kernel.value_or(Kernel::kAuto); kernel != Kernel::kAuto) {
    return forced(kernel, spec, needs);
  }
  for (const Kernel kernel : fastest_first(spec)) {
    const Candidate& candidate = built_in(kernel);
    const std::string refusal = refusal_of(candidate, spec, needs);
    if (refusal.empty()) return candidate;
    warn_of_missing_code(candidate, refusal);
    if (passed_over != nullptr) passed_over->push_back(candidate.name + " " + refusal);
  }
  const Candidate& tiled = built_in(Kernel::kTiled);
  const std::string refusal = refusal_of(tiled, spec, needs);
  require(refusal.empty(), "no kernel takes this call: even the tiled one {}", refusal);
  return tiled;
}

}  // namespace seqweave::attention
