// What the forward and the backward of ScheduledAttention have in common.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "src/exchange/head_exchange.h"
#include "src/layer/scheduled_attention.h"

namespace seqweave::detail {

/// What is saved for each chunk. It has k and v only if it opens them.
enum Saved : uint8_t { kQ, kK, kV, kOut, kLse, kSavedPerChunk };

inline at::Tensor rows(const at::Tensor& heads, TokenRun tokens) {
  return heads.defined() ? heads.narrow(1, tokens.first, tokens.length) : heads;
}

inline at::Tensor lse_rows(const at::Tensor& lse, TokenRun tokens) {
  return lse.defined() ? lse.narrow(2, tokens.first, tokens.length) : lse;
}

inline ForwardResult rows(const ForwardResult& result, TokenRun tokens) {
  return {.out = rows(result.out, tokens), .lse = lse_rows(result.lse, tokens)};
}

class Stages {
 protected:
  using Mode = ScheduledAttention::Mode;

  Stages(const ScheduledAttention::Setup& setup, const AttentionOptions& options)
      : setup_(setup),
        spec_(attention::with_options(setup.spec, options)),
        schedule_(setup.call.schedule),
        pipeline_(setup.call.group, spec_.device, static_cast<int>(schedule_.peers.size())) {}

  [[nodiscard]] const Chunk& chunk(size_t index) const { return schedule_.own().chunks[index]; }

  void transfer(const Pipeline::Work& work = {}) {
    setup_.call.allocating([] {});
    pipeline_.stage(work);
  }

  /// Runs some stages. A rank with no memory for a buffer between two of them cannot send or
  /// receive what the others expect, so it says so in the agreement at which they wait.
  template <class Part>
  auto reporting_lack_of_memory(const Part& part) {
    try {
      return part();
    } catch (const c10::OutOfMemoryError&) {
      setup_.call.allocating([] { throw; });
      throw;
    }
  }

  /// Runs a stage in which `kernel(problem)` attends from the chunk's queries to `kv`, unless the
  /// mask leaves nothing there.
  template <class Kernel>
  void stage(const Problem& of_chunk, size_t step, const Tensors& kv, const Kernel& kernel) {
    const at::Tensor q = rows(of_chunk.q, schedule_.steps[step].pairing.queries);
    if (q.numel() == 0 || setup_.mode == Mode::kMessagesOnly) return transfer();
    transfer([&](const std::function<void()>& await_transfer) {
      kernel(Problem{.spec = schedule_.for_step(of_chunk.spec, step),
                     .q = q,
                     .k = kv[0],
                     .v = kv[1],
                     .context = {.await_transfer = await_transfer, .kept = &kept_}});
    });
  }

  /// Runs a chunk's `steps(arguments...)` inside `call_operator(arguments..., body)`. Under a
  /// dispatch mode that may skip them, or throw around them. `accept(result, were_skipped)` throws
  /// on a result that will not do. Whatever throws, the other ranks get their messages.
  template <class CallOperator, class Steps, class Accept, class... Arguments>
  auto in_operator(const CallOperator& call_operator, const Steps& steps, const Accept& accept,
                   const Arguments&... arguments) {
    bool have_begun = false;
    std::optional<decltype(steps(arguments...))> own;
    try {
      auto result = call_operator(arguments..., [&](const Arguments&... given) {
        have_begun = true;
        return own.emplace(reporting_lack_of_memory([&] { return steps(given...); }));
      });
      accept(result, !have_begun);
      return std::pair(std::move(result), !have_begun);
    } catch (...) {
      // The steps hold back what a kernel throws, so this is a failed transfer or agreement.
      if (have_begun && !own) throw;
      pipeline_.fail(HeldException::current());
      // A dispatch mode that has thrown may throw again.
      without_modes_.emplace(c10::python_ks);
    }
    return std::pair(own ? std::move(*own) : steps(arguments...), false);
  }

  /// Ends the pass on all ranks alike, and returns what the exchanges have brought back.
  Tensors finish(const char* operation, const std::vector<HeadExchange*>& returning) {
    transfer();
    Tensors shards;
    setup_.call.together(operation, [&] {
      pipeline_.rethrow();
      for (HeadExchange* exchange : returning) {
        const Tensors own = exchange->take_shards(setup_.call.token_major);
        shards.insert(shards.end(), own.begin(), own.end());
      }
    });
    return shards;
  }

  const ScheduledAttention::Setup& setup_;
  const AttentionSpec spec_;
  const Schedule& schedule_;
  Pipeline pipeline_;

 private:
  at::Tensor kept_;
  std::optional<c10::impl::ExcludeDispatchKeyGuard> without_modes_;
};

}  // namespace seqweave::detail
