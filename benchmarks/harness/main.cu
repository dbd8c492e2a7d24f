// Checks and times our kernels without torch, so that it builds in seconds while tuning.
//
//   kernel_harness check FAMILIES [CASES]   small problems against float64, for compute-sanitizer
//   kernel_harness time FAMILIES [CASES]    forward and backward of large ones
//
// Both arguments are regular expressions.
#include <array>
#include <cstdio>
#include <regex>

#include "benchmarks/harness/reference.cuh"

namespace seqweave::harness {
namespace {

using Families = std::vector<std::pair<const char*, Family>>;

SparsityConfig fixed(int block) {
  return {.block = block};
}

SparsityConfig per_head_causal() {
  return {.different_layout_per_head = true,
          .unidirectional = true,
          .num_local_blocks = 8,
          .num_different_global_patterns = 8};
}

SparsityConfig bigbird(int block) {
  return {.mode = SparsityMode::kBigBird, .block = block, .num_random_blocks = 3};
}

SparsityConfig longformer() {
  return {.mode = SparsityMode::kLongformer};
}

SparsityConfig random_blocks(int block, int count) {
  return {.mode = SparsityMode::kBigBird,
          .block = block,
          .num_global_blocks = 0,
          .num_random_blocks = count,
          .num_sliding_window_blocks = 1};
}

/// Adds a copy with softcap, ALiBi and dropout of each case with many items or with splits.
std::vector<Case> with_general_twins(std::vector<Case> cases) {
  for (Case twin : std::vector(cases)) {
    if (!std::regex_search(twin.name, std::regex("many|split"))) continue;
    twin.name += ", general";
    twin.softcap = 4;
    twin.alibi = true;
    twin.dropout = 0.1F;
    cases.push_back(twin);
  }
  return cases;
}

int check_all(const Families& families, const std::regex& names) {
  // bf16 operands give about 3e-3 over a tensor, and up to twice that in its worst slot.
  constexpr double kTolerance = 6e-3;
  int failures = 0;
  int checks = 0;
  for (const auto [dim, value_dim] : {std::pair{40, 64},
                                      {64, 64},
                                      {104, 72},
                                      {128, 128},
                                      {192, 128},
                                      {256, 256},
                                      {136, 232},
                                      {512, 512},
                                      {328, 264}}) {
    for (Case c : with_general_twins({
             Case{"full", 201, 2, 1, dim},
             Case{"full, split last wave", 2100, 1, 1, dim, false, {}, 0, true},
             Case{"causal, dropout", 333, 2, 2, dim, true, {}, 0, false, 0.25F},
             Case{"window, documents, padding", 410, 2, 2, dim, false, {}, 70, true},
             Case{"causal, many items", 520, 60, 1, dim, true, {}, 40},
             Case{"causal, tiny items", 20, 900, 1, dim, true},
             Case{"causal, GQA", 700, 2, 2, dim, true},
             Case{"softcap, ALiBi", 300, 2, 2, dim, false, {}, 0, false, 0, 2, true},
             Case{"fixed 16", 403, 1, 1, dim, false, fixed(16)},
             Case{"per-head, GQA", 1100, 4, 2, dim, true, per_head_causal()},
             Case{"bigbird 48", 700, 1, 1, dim, false, bigbird(48)},
             Case{"split lists, sinks", 4400, 2, 2, dim, false, longformer(), 0, false, 0, 0, false,
                  true},
             Case{"all at once", 500, 2, 2, dim, true, bigbird(32), 100, true, 0.1F, 5, true, true},
             Case{"causal, split groups", 1100, 4, 4, dim, true},
             Case{"one large group", 300, 37, 37, dim, true},
             Case{.name = "few keys, split",
                  .tokens = 3000,
                  .heads = 2,
                  .group_size = 2,
                  .dim = dim,
                  .keys = 77},
             Case{.name = "few queries, split",
                  .tokens = 50,
                  .heads = 2,
                  .group_size = 1,
                  .dim = dim,
                  .causal = true,
                  .has_grad_lse = true,
                  .keys = 5000},
             Case{.name = "empty rows",
                  .tokens = 400,
                  .heads = 2,
                  .group_size = 1,
                  .dim = dim,
                  .causal = true,
                  .window = 90,
                  .has_grad_lse = true,
                  .keys = 231},
             Case{.name = "sharp scores",
                  .tokens = 900,
                  .heads = 2,
                  .group_size = 1,
                  .dim = dim,
                  .sharpness = 4},
             Case{.name = "bias in vectors",
                  .tokens = 333,
                  .heads = 4,
                  .group_size = 2,
                  .dim = dim,
                  .causal = true,
                  .bias = Bias::kRounded,
                  .keys = 424},
             Case{.name = "bias, dropout",
                  .tokens = 301,
                  .heads = 2,
                  .group_size = 2,
                  .dim = dim,
                  .ragged = true,
                  .dropout = 0.1F,
                  .bias = Bias::kRounded},
             Case{.name = "bias in float32",
                  .tokens = 403,
                  .heads = 2,
                  .group_size = 1,
                  .dim = dim,
                  .sparsity = fixed(16),
                  .bias = Bias::kFloat32},
             Case{.name = "bias, ALiBi",
                  .tokens = 200,
                  .heads = 2,
                  .group_size = 1,
                  .dim = dim,
                  .alibi = true,
                  .bias = Bias::kRounded},
             Case{.name = "bias, long lists",
                  .tokens = 1200,
                  .heads = 2,
                  .group_size = 2,
                  .dim = dim,
                  .bias = Bias::kRounded},
         })) {
      c.value_dim = value_dim;
      c.name = std::to_string(dim) + "/" + std::to_string(value_dim) + ", " + c.name;
      if (!std::regex_match(c.name, names)) continue;
      Problem problem(c);
      std::optional<Reference> reference;
      for (const auto& [name, family] : families) {
        if (!problem.prepare(family)) continue;
        problem.forward();
        problem.backward();
        if (!reference) reference.emplace(problem);
        const double error = reference->error(std::max(c.tokens, c.keys));
        const double slot_error = reference->error(kSlotTokens);
        const bool ok = error < kTolerance && slot_error < 2 * kTolerance;
        std::printf("%-4s %-10s %-42s %.1e %.1e\n", ok ? "ok" : "FAIL", name, c.name.c_str(), error,
                    slot_error);
        failures += ok ? 0 : 1;
        ++checks;
      }
    }
  }
  if (checks == 0) throw std::runtime_error("no case matches");
  return failures == 0 ? 0 : 1;
}

/// The medians of forward and of backward. They alternate without a pause, as in training: a GPU at
/// its power limit runs a short burst several percent faster.
std::array<float, 2> median_milliseconds(const Problem& problem) {
  constexpr int kWarmUps = 6;
  constexpr int kRounds = 15;
  std::vector<cudaEvent_t> marks(2 * kRounds + 1);
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  for (int n = -2 * kWarmUps; n < 2 * kRounds; ++n) {
    if (n == 0) check(cudaEventRecord(marks[0]));
    n % 2 == 0 ? problem.forward() : problem.backward();
    if (n >= 0) check(cudaEventRecord(marks[n + 1]));
  }
  check(cudaDeviceSynchronize());
  std::array<float, 2> medians{};
  for (int pass = 0; pass < 2; ++pass) {
    std::vector<float> times(kRounds);
    for (int n = 0; n < kRounds; ++n) {
      check(cudaEventElapsedTime(&times[n], marks[2 * n + pass], marks[2 * n + pass + 1]));
    }
    std::sort(times.begin(), times.end());
    medians[pass] = times[kRounds / 2];
  }
  for (const cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
  return medians;
}

int time_all(const Families& families, const std::regex& names) {
  constexpr int kTokens = 32768;
  std::printf("%-29s %8s %8s %8s %8s %8s\n", "", "plan ms", "forward", "backward", "sum",
              "TFLOP/s");
  for (const Case& c : {
           Case{"full", kTokens, 16, 1, 128},
           Case{"causal", kTokens, 16, 1, 128, true},
           Case{"full, 8K", kTokens / 4, 64, 1, 128},
           Case{"causal, 8K", kTokens / 4, 64, 1, 128, true},
           Case{"causal, 1K", kTokens / 32, 512, 1, 128, true},
           Case{"full, dim 64", kTokens, 32, 1, 64},
           Case{"causal, dim 64", kTokens, 32, 1, 64, true},
           Case{"4/1, 4K", kTokens / 8, 4, 4, 128, true},
           Case{"4/1, 8K", kTokens / 4, 4, 4, 128, true},
           Case{"4/1, 16K", kTokens / 2, 4, 4, 128, true},
           Case{"4/1, 32K", kTokens, 4, 4, 128, true},
           Case{"8/1, 4K", kTokens / 8, 8, 8, 128, true},
           Case{"8/1, 32K", kTokens, 8, 8, 128, true},
           Case{"32/1, 1K", kTokens / 32, 32, 32, 128, true},
           Case{"8/1, 16K", kTokens / 2, 8, 8, 128, true},
           Case{.name = "512 keys",
                .tokens = 75600,
                .heads = 12,
                .group_size = 1,
                .dim = 128,
                .keys = 512},
           Case{.name = "causal, dim 192",
                .tokens = kTokens,
                .heads = 16,
                .group_size = 1,
                .dim = 192,
                .causal = true,
                .value_dim = 128},
           Case{"causal, dim 256", kTokens, 8, 4, 256, true},
           Case{"causal, dim 512", kTokens / 2, 4, 1, 512, true},
           Case{"softcap, dim 256", kTokens, 8, 4, 256, true, {}, 0, false, 0, 50},
           Case{.name = "bias",
                .tokens = kTokens / 4,
                .heads = 16,
                .group_size = 1,
                .dim = 128,
                .bias = Bias::kFixed},
           Case{"softcap", kTokens, 16, 1, 128, true, {}, 0, false, 0, 50},
           Case{"ALiBi", kTokens, 16, 1, 128, true, {}, 0, false, 0, 0, true},
           Case{"dropout", kTokens, 16, 1, 128, true, {}, 0, false, 0.1F},
           Case{"window 128", kTokens, 16, 1, 128, true, {}, 128},
           Case{"window 512", kTokens, 16, 1, 128, true, {}, 512},
           Case{"window 1024", kTokens, 16, 1, 128, true, {}, 1024},
           Case{"window 512, dim 64", kTokens, 32, 1, 64, true, {}, 512},
           Case{"fixed 64", kTokens, 16, 1, 128, false, fixed(64)},
           Case{"fixed 16", kTokens, 16, 1, 128, false, fixed(16)},
           Case{"per-head causal", kTokens, 16, 1, 128, true, per_head_causal()},
           Case{"random 128", kTokens, 16, 1, 128, false, random_blocks(128, 26)},
           Case{"random 64", kTokens, 16, 1, 128, false, random_blocks(64, 51)},
           Case{"bigbird 128", kTokens, 16, 1, 128, false, bigbird(128)},
           Case{"bigbird 64", kTokens, 16, 1, 128, false, bigbird(64)},
           Case{"bigbird 64, dim 64", kTokens, 32, 1, 64, false, bigbird(64)},
           Case{"bigbird 16", kTokens, 16, 1, 128, false, bigbird(16)},
           Case{"bslongformer 16", kTokens, 16, 1, 128, false, longformer()},
       }) {
    if (!std::regex_match(c.name, names)) continue;
    Problem problem(c);
    const double flops = (8.0 * c.dim + 6 * c.value_dim) * problem.attended_pairs();
    for (const auto& [name, family] : families) {
      if (!problem.prepare(family)) continue;
      const auto [forward, backward] = median_milliseconds(problem);
      std::printf("%-18s %-10s %8.1f %8.3f %8.3f %8.3f %8.0f\n", c.name.c_str(), name,
                  problem.plan_milliseconds, forward, backward, forward + backward,
                  flops / (forward + backward) * 1e-9);
    }
  }
  return 0;
}

int run(const std::vector<std::string>& words) {
  Families families{{"portable", Family::kPortable},
                    {"hopper", Family::kHopper},
                    {"one_pass", Family::kOnePass},
                    {"two_passes", Family::kTwoPasses},
                    {"narrow", Family::kNarrow}};
  std::erase_if(families, [&](const auto& family) {
    return words.size() < 2 || !std::regex_match(family.first, std::regex(words[1]));
  });
  if (families.empty() || words.size() > 3 || (words[0] != "check" && words[0] != "time")) {
    std::fputs(
        "usage: kernel_harness check|time 'portable|hopper|one_pass|two_passes|narrow' [CASES]\n",
        stderr);
    return 2;
  }
  if (!sm90::runs_on_current_device()) {
    std::erase_if(families, [](const auto& family) { return family.second != Family::kPortable; });
  }
  if (families.empty() || !sm80::runs_on_current_device()) {
    constexpr int kSkipped = 77;
    std::fputs("kernel_harness: there is no GPU that runs these kernels\n", stderr);
    return kSkipped;
  }
  const std::regex names(words.size() == 3 ? words[2] : ".*");
  return words[0] == "check" ? check_all(families, names) : time_all(families, names);
}

}  // namespace
}  // namespace seqweave::harness

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return seqweave::harness::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernel_harness: %s\n", error.what());
    return 1;
  }
}
