// Spans and selections by block in the fused kernels, whose plans the GPU makes.
#include "seqweave/masks.h"
#include "tests/mpi/harness.h"
#include "tests/mpi/random_masks.h"

namespace seqweave::test {
namespace {

class Planned : public KernelFixture {};

/// Lists so long that they are split, on the side of the queries and on that of the keys. They also
/// have more blocks than the planner sorts at once, and more segments than it has room for.
std::vector<Case> long_lists(int64_t dim) {
  Random random(141);
  std::vector<Case> cases;
  for (const Shape& shape : {Shape{1, 40, 2, 1, dim, 26000}, Shape{2, 17000, 2, 1, dim, 70}}) {
    const int blocks = static_cast<int>(shape.keys / 16);
    // Of few key blocks, the last is chosen rarely, and the others by most.
    const at::Tensor indices = drawn(
        {shape.batch, 2, (shape.length + 15) / 16, blocks / 2},
        [&](int64_t) { return random.one_in(100) ? blocks : random.between(-1, blocks - 1); });
    cases.emplace_back(shape, at::kBFloat16,
                       AttentionOptions{.selection = Selection{indices, 16, 16}});
    // The slots are in turn hidden, seen whole, and seen in part.
    const at::Tensor spans = drawn({shape.batch, shape.keys, 1, 2}, [&](int64_t n) {
      const int64_t kind = n / 2 % shape.keys / 16 % 3;
      return n % 2 == 0 || kind == 0 ? 5 * (kind - 1) : shape.length;
    });
    cases.emplace_back(shape, at::kHalf, AttentionOptions{.seen_by = spans});
  }
  return cases;
}

TEST_P(Planned, MatchesFloat64OverRandomMasksAndOptions) {
  Random random(140);
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t kv_heads = random.between(1, 2);
    const int64_t dim =
        std::min(random.pick<int64_t>({20, 64, 128, 128, 192, 256, 512}), max_dim());
    const Shape shape{random.between(1, 2), random.between(1, random.pick({60, 300, 700})),
                      kv_heads * random.between(1, 3), kv_heads, dim};
    Case problem = Case::random(random, fitted(varied(random, shape)),
                                random.pick({at::kBFloat16, at::kHalf}));
    AttentionOptions& options = problem.options;
    if (trial % 3 != 0) options.seen_by = random_spans(random, problem.shape);
    if (trial % 3 != 1) {
      options.layout.reset();
      options.sparsity.reset();
      while (!options.selection || options.selection->query_block == 1) {
        options.selection = random_selection(random, problem.shape);
      }
    }
    options.deterministic = random.one_in(4);
    check(fitted(problem));
  }
}

// Hopper's wide items and its backward in one pass need long lists.
TEST_P(Planned, MatchesFloat64WhereWholeTilesAreVisible) {
  Random random(142);
  for (const int64_t block : {64, 128, 208}) {
    const Shape shape{1, 2300, 2, block == 64 ? 1 : 2, block == 208 ? 64 : 128};
    const int blocks = static_cast<int>(shape.keys / block) + 1;
    const at::Tensor indices =
        drawn({1, 2, blocks, blocks}, [&](int64_t) { return random.between(0, blocks); });
    check({shape,
           at::kBFloat16,
           {.causal = block == 128, .selection = Selection{indices, block, block}}});
    check({shape, at::kBFloat16, {.seen_by = masks::block_diffusion(shape.length / 2, block / 2)}});
  }
}

TEST_P(Planned, MatchesFloat64OnListsThatAreSplit) {
  for (const Case& problem : long_lists(128)) check(problem);
}

TEST_P(Planned, AddsUpTheHundredsOfPartsOfOneItem) {
  const Shape shape{1, 34000, 32, 1, 8, 16};
  const at::Tensor all =
      drawn({1, shape.keys, 1, 2}, [&](int64_t n) { return n % 2 * shape.length; });
  check({shape, at::kBFloat16, {.seen_by = all}});
}

TEST_P(Planned, GivesTheSameBitsOnEveryRunInDeterministicMode) {
  for (Case problem : long_lists(64)) {
    problem.options.deterministic = true;
    const Tensors first = run(problem);
    for (int repeat = 0; repeat < 10; ++repeat) {
      const Tensors again = run(problem);
      for (size_t n = 0; n < first.size(); ++n) ASSERT_TRUE(again[n].equal(first[n])) << n;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Planned, testing::Values(Kernel::kHopper, Kernel::kPortable),
                         KernelFixture::name_of);

}  // namespace
}  // namespace seqweave::test
