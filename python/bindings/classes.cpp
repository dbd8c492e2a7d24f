// The library's objects as torch classes. The package wraps them; none is public.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "attention/ops/schema.h"
#include "attention/spec/option_table.h"
#include "comm/agreement.h"
#include "comm/c10d/process_group_transport.h"
#include "seqweave/exchange.h"
#include "seqweave/training.h"
#include "src/batch/sharding_state.h"
#include "src/layer/joint_attention.h"
#include "src/layer/layer.h"
#include "src/mesh/mesh_shape.h"
#include "src/mesh/mesh_state.h"
#include "support/check.h"
#include "support/hash.h"
#include "support/transfer_blocks.h"

namespace seqweave::python {
namespace {

using attention::Signature;
using detail::Layer;
using Optional = std::optional<at::Tensor>;

template <class Value>
struct Holder : torch::CustomClassHolder {
  explicit Holder(Value held) : value(std::move(held)) {}
  Value value;
};

template <class Value>
using Held = c10::intrusive_ptr<Holder<Value>>;

template <class Value>
Held<Value> hold(Value value) {
  return c10::make_intrusive<Holder<Value>>(std::move(value));
}

/// A process group carries tensors on any device, so a mesh takes that of each call.
Mesh for_tensor(const Held<Mesh>& mesh, const at::Tensor& tensor) {
  return detail::on_device(mesh->value, tensor.device());
}

/// The Python function that the package has filed under `handle`.
LocalAttention python_attention(int64_t handle) {
  const auto call = [handle](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options, const Placement& /*placement*/) {
    require(!options.key_mask.defined() && !options.document_ids.defined(),
            "the sharding has padding or documents, which only seqweave.attention applies; pass "
            "masks to your own function as arguments, and leave the sharding out");
    static const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow("seqweave::_call_python", "");
    c10::Stack stack{handle, q, k, v};
    op.callBoxed(stack);
    return stack.front().toTensor();
  };
  // It sees the tensors' shapes, and is handed no option whose meaning they would change.
  return {"local_attention", call, {.options = {"unequal_lengths", "value_dim"}}};
}

std::string fingerprint(const at::Tensor& tensor) {
  if (!tensor.defined()) return "none";
  const at::Tensor values = tensor.to(at::kCPU, at::kLong).contiguous();
  const Hash hash(std::span(values.const_data_ptr<int64_t>(), values.numel()));
  return fmt::format("{} with hash {:016x}", tensor.sizes().vec(), hash.value());
}

/// Returns `make(the document ids on the host)`, and has the ranks compare what they were given.
template <class Make>
auto from_same_batch(const Held<Mesh>& mesh, const char* operation, const Batch& batch,
                     int64_t length, const Make& make) {
  const Communicator& group = mesh->value.sequence();
  std::optional<decltype(make(at::Tensor()))> made;
  comm::agree(group, operation, [&](comm::Proposal& proposal) {
    const at::Tensor& ids = batch.document_ids;
    const at::Tensor host_ids = ids.defined() && group.size() > 1 ? ids.cpu() : at::Tensor();
    made = make(host_ids);
    if (group.size() == 1) return;
    proposal.add("static_shapes", batch.static_shapes);
    for (const auto& [name, tensor] : {std::pair{"tokens", batch.tokens},
                                       {"labels", batch.labels},
                                       {"key_mask", batch.key_mask},
                                       {"document_ids", host_ids}}) {
      proposal.add(fmt::format("the batch's {} (a sequence group must load one batch)", name),
                   fingerprint(tensor));
    }
    proposal.add("the length", length);
  });
  return made.value();
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, Held<Sharding>> shard_same_batch(
    const Held<Mesh>& mesh, const at::Tensor& tokens, const Optional& labels,
    const Optional& key_mask, const Optional& document_ids, bool static_shapes) {
  const Batch batch{.tokens = tokens,
                    .labels = labels.value_or(at::Tensor()),
                    .key_mask = key_mask.value_or(at::Tensor()),
                    .document_ids = document_ids.value_or(at::Tensor()),
                    .static_shapes = static_shapes};
  const ShardedBatch own =
      from_same_batch(mesh, "shard_batch", batch, tokens.numel(), [&](const at::Tensor& host_ids) {
        return detail::shard_batch(for_tensor(mesh, tokens), batch, host_ids);
      });
  return {own.tokens, own.labels, own.positions, hold(own.sharding)};
}

Held<Sharding> shard_same_length(const Held<Mesh>& mesh, int64_t length, const Optional& key_mask,
                                 const Optional& document_ids, bool static_shapes) {
  const Batch masks{.key_mask = key_mask.value_or(at::Tensor()),
                    .document_ids = document_ids.value_or(at::Tensor()),
                    .static_shapes = static_shapes};
  // The masks stay where they are. Of two, one that is on a GPU takes the other along.
  Mesh on = mesh->value;
  for (const Optional& mask : {key_mask, document_ids}) {
    if (mask && !mask->is_cpu()) on = for_tensor(mesh, *mask);
  }
  return hold(
      from_same_batch(mesh, "Sharding.from_length", masks, length, [&](const at::Tensor& host_ids) {
        return detail::sharding_from_length(
            on, length, {masks.key_mask, masks.document_ids, static_shapes}, host_ids);
      }));
}

template <auto kExchange>
Tensors exchange(const Held<Mesh>& mesh, const Tensors& tensors, const Held<Sharding>& sharding) {
  return kExchange(tensors.empty() ? mesh->value : for_tensor(mesh, tensors.front()), tensors,
                   sharding->value);
}

void make_options(const c10::OperatorHandle& /*op*/, c10::Stack* stack) {
  AttentionOptions options = attention::pop_arguments(*stack, Signature::kOptionsAlone).options;
  stack->emplace_back(hold(std::move(options)));
}

void bind_config(torch::Library& library) {
  library.class_<Holder<Config>>("_Config")
      .def_static("load",
                  [](const std::string& file, const std::vector<std::string>& overrides) {
                    return hold(Config::load(file, overrides));
                  })
      .def_static("parse",
                  [](const std::string& json, const std::vector<std::string>& overrides) {
                    return hold(Config::parse(json, overrides));
                  })
      .def("notices", [](const Held<Config>& self) { return self->value.notices; })
      .def("timeout_seconds", [](const Held<Config>& self) { return self->value.timeout_seconds; })
      .def("mesh_shape", [](const Held<Config>& self, const Held<Communicator>& all) {
        std::vector<int64_t> sizes;
        comm::agree(all->value, "making the mesh", [&](comm::Proposal& proposal) {
          const detail::MeshShape shape = detail::mesh_shape(self->value, all->value.size());
          const detail::RingChoice ring = detail::ring_of(self->value, shape.sequence, shape.model);
          sizes = {shape.data, shape.sequence, shape.model, ring.size, ring.is_fixed ? 1 : 0};
          proposal.add("the data, sequence and model sizes", std::span(sizes).first(3));
          proposal.add("ring_size", ring.text());
        });
        return sizes;
      });
}

void bind_attention(torch::Library& library) {
  library.class_<Holder<AttentionOptions>>("_Options");
  library.def(fmt::format("_options({}) -> __torch__.torch.classes.seqweave._Options",
                          attention::schema_of(Signature::kOptionsAlone))
                  .c_str(),
              torch::CppFunction::makeFromBoxedFunction<make_options>());
  library.def("_kernels", [] {
    c10::Dict<std::string, int64_t> numbers;
    for (const Kernel kernel : attention::kKernels) {
      numbers.insert(std::string(kernel_name(kernel)), static_cast<int64_t>(kernel));
    }
    return numbers;
  });
  library.def("_call_python(int handle, Tensor q, Tensor k, Tensor v) -> Tensor");

  using Self = Held<LocalAttention>;
  library.class_<Holder<LocalAttention>>("_Attention")
      .def_static("flash", [] { return hold(flash_attention()); })
      .def_static("python", [](int64_t handle) { return hold(python_attention(handle)); })
      .def_static("from_config",
                  [](const Held<Config>& config, int64_t layer) {
                    return hold(make_attention(config->value, layer));
                  })
      .def("attend",
           [](const Self& self, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
              const Held<AttentionOptions>& options) {
             return self->value(q, k, v, options->value);
           })
      .def("attend_with_lse",
           [](const Self& self, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
              const Held<AttentionOptions>& options) {
             const auto [out, lse] = self->value.forward_with_lse(q, k, v, options->value);
             return std::tuple(out, lse);
           })
      .def("explain", [](const Self& self, const at::Tensor& q, const at::Tensor& k,
                         const at::Tensor& v, const Held<AttentionOptions>& options) {
        return self->value.explain(q, k, v, options->value);
      });
}

void bind_communicator(torch::Library& library) {
  using Self = Held<Communicator>;
  library.class_<Holder<Communicator>>("_Communicator")
      .def_static("transfer_blocks", [] { return int64_t{kTransferBlocks}; })
      .def_static("alone", [] { return hold(Communicator()); })
      .def_static(
          "over",
          [](const c10::IValue& host, const c10::IValue& device) {
            return hold(comm::borrow_process_group(device.toCustomClass<c10d::ProcessGroup>(),
                                                   host.toCustomClass<c10d::ProcessGroup>()));
          })
      .def("lend_ulysses_group",
           [](const Self& self, const c10::IValue& group) {
             comm::lend_ulysses_group(self->value, group.toCustomClass<c10d::ProcessGroup>());
           })
      // Throws on all ranks if one has failed or is in another operation. Returns each one's
      // number.
      .def("agree",
           [](const Self& self, const std::string& operation, int64_t number) {
             return comm::agree(self->value, operation,
                                [&](comm::Proposal& proposal) {
                                  proposal.add("the step", "exchanging a number");
                                  proposal.counts = {number};
                                })
                 .counts[0];
           })
      // Takes the place of an operation that the other ranks have begun, and throws on all.
      .def("refuse", [](const Self& self, const std::string& operation, const std::string& why) {
        comm::agree(self->value, operation,
                    [&](comm::Proposal& /*proposal*/) { throw Error(why); });
      });
}

void bind_mesh(torch::Library& library) {
  library.class_<Holder<Sharding>>("_Sharding")
      .def_static(
          "documents_from_positions",
          [](const at::Tensor& position_ids) { return documents_from_positions(position_ids); })
      .def_static("documents_from_lengths",
                  [](const at::Tensor& lengths, int64_t batch, int64_t tokens) {
                    return documents_from_lengths(lengths, batch, tokens);
                  })
      .def("sequence_length",
           [](const Held<Sharding>& self) { return self->value.sequence_length(); })
      .def("shard", [](const Held<Sharding>& self, const at::Tensor& whole, int64_t dim) {
        return self->value.shard(whole, dim);
      });

  using Group = Held<Communicator>;
  using Self = Held<Mesh>;
  library.class_<Holder<Mesh>>("_Mesh")
      .def_static(
          "over",
          [](const Group& sequence, const Group& model, const Group& data, const Group& replicas) {
            return hold(detail::mesh_of(
                {.groups = {sequence->value, model->value, data->value, replicas->value}}));
          })
      .def("with_ring",
           [](const Self& self, int64_t size, bool is_fixed) {
             detail::RingChoice ring = detail::fixed_ring(size, self->value.sequence().size());
             ring.is_fixed = is_fixed;
             return hold(detail::with_ring(self->value, ring));
           })
      .def("shard_batch", &shard_same_batch)
      .def("shard_length", &shard_same_length)
      .def("to_heads", &exchange<to_heads>)
      .def("to_tokens", &exchange<to_tokens>)
      .def("own_heads",
           [](const Self& self, int64_t num_heads) {
             const HeadRange heads = own_heads(self->value, num_heads);
             return std::tuple(heads.first, heads.count);
           })
      .def("gather_sequence",
           [](const Self& self, const at::Tensor& shard,
              const std::optional<Held<Sharding>>& sharding, int64_t dim) {
             const Mesh mesh = for_tensor(self, shard);
             return sharding ? gather_sequence(mesh, shard, (*sharding)->value, dim)
                             : gather_sequence(mesh, shard, dim);
           })
      .def("linear_loss",
           [](const Self& self, const at::Tensor& hidden, const at::Tensor& weight,
              const at::Tensor& labels, const Optional& count, const Optional& bias,
              std::optional<double> softcap) {
             return linear_loss(for_tensor(self, hidden), hidden, weight, labels,
                                count.value_or(at::Tensor()),
                                {.bias = bias.value_or(at::Tensor()), .softcap = softcap});
           })
      .def("count_valid_tokens",
           [](const Self& self, const at::Tensor& labels) {
             return count_valid_tokens(for_tensor(self, labels), labels);
           })
      .def("token_weighted_loss", [](const Self& self, const at::Tensor& logits,
                                     const at::Tensor& labels, const Optional& valid_tokens) {
        return token_weighted_loss(for_tensor(self, logits), logits, labels,
                                   valid_tokens.value_or(at::Tensor()));
      });
}

void bind_layer(torch::Library& library) {
  library.class_<Holder<Layer>>("_Layer")
      .def_static("make",
                  [](const Held<Mesh>& mesh, c10::Device device, int64_t num_heads,
                     int64_t num_kv_heads, bool sequence_first,
                     const Held<LocalAttention>& attention, std::optional<int64_t> head_chunks) {
                    return hold(Layer(detail::on_device(mesh->value, device), num_heads,
                                      num_kv_heads, sequence_first, attention->value, head_chunks));
                  })
      .def("local_heads",
           [](const Held<Layer>& self) {
             const auto [query, kv] = self->value.local_heads();
             return std::vector<int64_t>{query.first, query.count, kv.first, kv.count};
           })
      .def("attend_jointly",
           [](const Held<Layer>& self, const Tensors& qkv, const Tensors& whole,
              const Optional& whole_key_mask, const Held<AttentionOptions>& options,
              const std::optional<Held<Sharding>>& sharding, bool training) {
             const auto [out, whole_out] = detail::attend_jointly(
                 self->value, qkv,
                 {whole.at(0), whole.at(1), whole.at(2), whole_key_mask.value_or(at::Tensor())},
                 options->value, sharding ? &(*sharding)->value : nullptr, training);
             return std::tuple(out, whole_out);
           })
      .def("attend",
           [](const Held<Layer>& self, const at::Tensor& q, const at::Tensor& k,
              const at::Tensor& v, const Held<AttentionOptions>& options,
              const std::optional<Held<Sharding>>& sharding, bool training) {
             return self->value.forward({q, k, v}, options->value,
                                        sharding ? &(*sharding)->value : nullptr, training);
           })
      .def("attend_with_lse", [](const Held<Layer>& self, const at::Tensor& q, const at::Tensor& k,
                                 const at::Tensor& v, const Held<AttentionOptions>& options,
                                 const std::optional<Held<Sharding>>& sharding, bool training) {
        const auto [out, lse] = self->value.forward_with_lse(
            {q, k, v}, options->value, sharding ? &(*sharding)->value : nullptr, training);
        return std::tuple(out, lse);
      });
}

}  // namespace

// A class must be bound before the first signature that names it.
TORCH_LIBRARY_FRAGMENT(seqweave, library) {
  bind_communicator(library);
  bind_config(library);
  bind_attention(library);
  bind_mesh(library);
  bind_layer(library);
}

}  // namespace seqweave::python
