// What a LocalAttention is made of, and how it runs between two exchanges.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "seqweave/attention.h"
#include "support/tensors.h"

namespace seqweave::detail {

/// How tensors get from the caller to the heads that attend, and back. The two maps are each
/// other's adjoint, and take either {q, k, v} or one tensor like q. This base leaves them where
/// they are.
class Route {
 public:
  virtual ~Route() = default;

  [[nodiscard]] virtual Tensors to_heads(const Tensors& tensors) const { return tensors; }
  [[nodiscard]] virtual Tensors to_tokens(const Tensors& tensors) const { return tensors; }
  /// Runs this rank's work. If it throws on any rank, this throws on all.
  virtual void together(const char* /*operation*/, const std::function<void()>& work) const {
    work();
  }
};

struct AttentionDefinition {
  std::string name;
  /// Empty for flash and block-sparse, which run stepwise: a forward with log-sum-exp and a
  /// matching backward, inside one autograd node with the exchanges.
  AttentionFunction plain{};
  Accepts accepts{};  ///< Of a plain attention; a stepwise one takes every option.
  bool is_built_in = false;
  bool needs_layout = false;
  AttentionOptions defaults{};

  /// The call's options over the defaults. Throws on those that this attention cannot take.
  [[nodiscard]] AttentionOptions with_defaults(const AttentionOptions& options) const;

  /// `options` are resolved and seeded; `placement` is that of the tensors after `to_heads`.
  /// A null route means no exchange.
  [[nodiscard]] at::Tensor run(const Tensors& qkv, const AttentionOptions& options,
                               const Placement& placement,
                               const std::shared_ptr<const Route>& route) const;
};

struct AttentionAccess {
  static const AttentionDefinition& definition(const LocalAttention& attention) {
    return *attention.definition_;
  }
  static LocalAttention make(AttentionDefinition definition) {
    return LocalAttention(std::make_shared<const AttentionDefinition>(std::move(definition)));
  }
};

}  // namespace seqweave::detail
