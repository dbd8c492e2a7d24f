#include "src/layer.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "attention/arguments.h"
#include "attention/definition.h"
#include "attention/layout/modes.h"
#include "attention/layout_access.h"
#include "comm/agreement.h"
#include "src/head_exchange.h"
#include "src/shard_lengths.h"
#include "support/check.h"

namespace seqweave::detail {
namespace {

template <class Value>
std::string or_unset(const std::optional<Value>& value) {
  return value ? fmt::format("{}", *value) : "unset";
}

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// All that the host knows of a tensor, less its device's index.
std::string outline(const at::Tensor& tensor) {
  if (!tensor.defined()) return "none";
  return fmt::format("{} {} on {}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec(),
                     c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true),
                     needs_gradient(tensor) ? " with a gradient" : "");
}

std::string outline_layout(const AttentionOptions& options) {
  std::string text;
  if (options.sparsity) text += fmt::format("pattern {:016x}", layout::hash_of(*options.sparsity));
  if (options.layout) {
    text += fmt::format("layout {:016x}", LayoutAccess::table(*options.layout).hash());
  }
  return text.empty() ? "none" : text;
}

void propose_options(comm::Proposal& proposal, const AttentionOptions& options) {
  proposal.add("causal", or_unset(options.causal));
  proposal.add("scale", or_unset(options.scale));
  proposal.add("window", or_unset(options.window));
  proposal.add("dropout", options.dropout.value_or(0));
  proposal.add("the layout", outline_layout(options));
  proposal.add("key_mask", outline(options.key_mask));
  proposal.add("document_ids", outline(options.document_ids));
  proposal.add("bias", outline(options.bias));
  proposal.add("dropout_seed", outline(options.dropout_seed));
  proposal.add("softcap", or_unset(options.softcap));
  proposal.add("alibi_slopes", outline(options.alibi_slopes));
  proposal.add("sinks", outline(options.sinks));
  proposal.add("deterministic", or_unset(options.deterministic));
  proposal.add("kernel", kernel_name(options.kernel.value_or(Kernel::kAuto)));
  // Their values are the plug-in's business, and may well differ between ranks.
  std::vector<std::string> extras;
  extras.reserve(options.extras.size());
  for (const auto& [name, value] : options.extras) extras.push_back(name);
  proposal.add("the names of the extras", extras);
}

void take_mask(const char* name, at::Tensor& option, const at::Tensor& from_sharding) {
  if (!from_sharding.defined()) return;
  require(!option.defined() || option.is_same(from_sharding),
          "{} is in both the options and the sharding; give it once", name);
  option = from_sharding;
}

}  // namespace

Layer::Layer(const Mesh& mesh, int64_t num_heads, int64_t num_kv_heads, bool sequence_first,
             LocalAttention attention)
    : mesh_(mesh),
      plan_(num_heads, num_kv_heads,
            {.model_size = mesh.model().size(),
             .model_rank = mesh.model().rank(),
             .sequence_size = mesh.sequence().size()}),
      sequence_first_(sequence_first),
      attention_(std::move(attention)) {}

void Layer::check_shards(const Tensors& qkv) const {
  const at::Tensor& q = qkv[0];
  const at::Tensor& k = qkv[1];
  attention::check_tensors(q, k, qkv[2]);
  const HeadShare& heads = plan_.of_model_rank();
  require(
      q.size(2) == heads.query.count && k.size(2) == heads.kv.count,
      "q has {} heads and k has {}, but the layer expects {} and {}: the model has {} heads and "
      "{} KV heads, and model_parallel_size is {}",
      q.size(2), k.size(2), heads.query.count, heads.kv.count, plan_.num_heads(),
      plan_.num_kv_heads(), mesh_.model().size());
  require(q.size(1) == k.size(1), "q has {} tokens on this rank, but k has {}", q.size(1),
          k.size(1));
  require(q.is_cpu() || q.device() == mesh_.device() || mesh_.sequence().size() == 1,
          "the tensors are on {}, but the mesh was made for {}", q.device().str(),
          mesh_.device().str());
}

void Layer::propose(comm::Proposal& proposal, const Tensors& qkv,
                    const AttentionOptions& options) const {
  const at::Tensor& q = qkv[0];
  proposal.add("the attention", attention_.name());
  proposal.add("the heads and KV heads", std::pair(plan_.num_heads(), plan_.num_kv_heads()));
  proposal.add("the batch size", q.size(0));
  proposal.add("the head dim", q.size(3));
  proposal.add("the dtype", c10::toString(q.scalar_type()));
  proposal.add("the device type", c10::DeviceTypeName(q.device().type(), /*lower_case=*/true));
  // A rank that needs none would never join backward.
  proposal.add("whether a gradient is needed", std::ranges::any_of(qkv, needs_gradient));
  propose_options(proposal, options);
}

// Every rank draws, which keeps generators in step; the draw of the mesh's first rank counts.
at::Tensor Layer::shared_seed(const at::Tensor& like) const {
  at::Tensor seed = attention::draw_seed(like);
  mesh_.replicas().broadcast(seed);
  mesh_.model().broadcast(seed);
  return seed;
}

Placement Layer::placement(int64_t batch, int64_t sequence_length) const {
  const std::vector<TokenRun> all{{.first = 0, .length = sequence_length}};
  return {.num_heads = plan_.num_heads(),
          .first_head = plan_.of_sequence_rank(mesh_.sequence().rank()).query.first,
          .group_size = plan_.group_size(),
          .first_sample = mesh_.data().rank() * batch,
          .sequence_length = sequence_length,
          .query_positions = all,
          .key_positions = all};
}

at::Tensor Layer::forward(Tensors qkv, const AttentionOptions& options, const Sharding* sharding,
                          bool training) const {
  const Communicator& group = mesh_.sequence();
  const AttentionDefinition& definition = AttentionAccess::definition(attention_);
  for (at::Tensor& tensor : qkv) {
    if (sequence_first_ && tensor.defined() && tensor.dim() == 4) tensor = tensor.transpose(0, 1);
  }
  const at::Tensor& q = qkv[0];

  AttentionOptions call = options;
  const std::vector<int64_t> tokens =
      comm::agree(group, "DistributedAttention", [&](comm::Proposal& proposal) {
        check_shards(qkv);
        proposal.tokens = q.size(1);
        if (sharding != nullptr) {
          check_shard_length(*sharding, group, q.size(1));
          take_mask("key_mask", call.key_mask, sharding->key_mask());
          take_mask("document_ids", call.document_ids, sharding->document_ids());
        }
        call = definition.with_defaults(call);
        if (!training) call.dropout = 0;
        attention::check_option_devices(call, q);
        if (group.size() > 1) propose(proposal, qkv, call);
      });

  // The rest depends only on what the ranks agreed on, so it passes or throws on all alike.
  const int64_t length = std::accumulate(tokens.begin(), tokens.end(), int64_t{0});
  call = attention::resolve(std::move(call), q, plan_.num_heads(), length, mesh_.model().size());
  if (attention::needs_seed(call)) call.dropout_seed = shared_seed(q);

  std::shared_ptr<const Route> route;
  if (group.size() > 1) {
    route = std::make_shared<HeadExchange>(group, plan_, tokens, sequence_first_);
  }
  const at::Tensor out = definition.run(qkv, call, placement(q.size(0), length), route);
  return (sequence_first_ ? out.transpose(0, 1) : out).contiguous();
}

}  // namespace seqweave::detail
