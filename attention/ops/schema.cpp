#include "attention/ops/schema.h"

#include <optional>
#include <string_view>

#include "attention/layout/layout_state.h"
#include "attention/spec/option_table.h"
#include "support/check.h"

namespace seqweave::attention {
namespace {

/// How a C++ type travels: its name and default in a schema, and both conversions.
template <class Value>
struct Wire;

template <class Value>
struct PlainWire {
  static c10::IValue write(const Value& value) { return value; }
  static Value read(const c10::IValue& value) { return value.to<Value>(); }
};

template <>
struct Wire<bool> : PlainWire<bool> {
  static constexpr std::string_view kType = "bool", kDefault = "False";
};
template <>
struct Wire<int64_t> : PlainWire<int64_t> {
  static constexpr std::string_view kType = "int", kDefault = "0";
};
template <>
struct Wire<std::vector<int64_t>> {
  static constexpr std::string_view kType = "int[]", kDefault = "[]";
  static c10::IValue write(const std::vector<int64_t>& values) {
    // Shared, as a schema's default is: most calls have three, and each would be an allocation.
    static const c10::IValue empty(std::vector<int64_t>{});
    return values.empty() ? empty : c10::IValue(values);
  }
  static std::vector<int64_t> read(const c10::IValue& value) {
    return value.toListRef().empty() ? std::vector<int64_t>() : value.toIntVector();
  }
};
template <>
struct Wire<std::optional<bool>> : PlainWire<std::optional<bool>> {
  static constexpr std::string_view kType = "bool?", kDefault = "None";
};
template <>
struct Wire<std::optional<int64_t>> : PlainWire<std::optional<int64_t>> {
  static constexpr std::string_view kType = "int?", kDefault = "None";
};
template <>
struct Wire<std::optional<double>> : PlainWire<std::optional<double>> {
  static constexpr std::string_view kType = "float?", kDefault = "None";
};

template <>
struct Wire<std::optional<WindowSides>> {
  static constexpr std::string_view kType = "int[]?", kDefault = "None";
  static c10::IValue write(const std::optional<WindowSides>& sides) {
    return sides ? c10::IValue(std::vector{sides->left, sides->right}) : c10::IValue();
  }
  static std::optional<WindowSides> read(const c10::IValue& value) {
    if (value.isNone()) return std::nullopt;
    const std::vector<int64_t> sides = value.toIntVector();
    require(sides.size() == 2, "a window has two sides, (left, right), but got {}", sides);
    return WindowSides{.left = sides[0], .right = sides[1]};
  }
};

template <>
struct Wire<at::Tensor> {
  static constexpr std::string_view kType = "Tensor?", kDefault = "None";
  static c10::IValue write(const at::Tensor& tensor) {
    return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
  }
  static at::Tensor read(const c10::IValue& value) {
    return value.isNone() ? at::Tensor() : value.toTensor();
  }
};

template <>
struct Wire<std::optional<BlockLayout>> {
  static constexpr std::string_view kType = "Tensor?", kDefault = "None";
  static c10::IValue write(const std::optional<BlockLayout>& layout) {
    return layout ? c10::IValue(layout->state().words) : c10::IValue();
  }
  static std::optional<BlockLayout> read(const c10::IValue& value) {
    if (value.isNone()) return std::nullopt;
    return detail::layout_of_words(value.toTensor());
  }
};

template <>
struct Wire<std::optional<TopK>> {
  static constexpr std::string_view kType = "int[]?", kDefault = "None";
  static c10::IValue write(const std::optional<TopK>& rule) {
    return rule ? c10::IValue(std::vector{rule->k, rule->query_block, rule->key_block})
                : c10::IValue();
  }
  static std::optional<TopK> read(const c10::IValue& value) {
    if (value.isNone()) return std::nullopt;
    const std::vector<int64_t> sizes = value.toIntVector();
    require(sizes.size() == 3, "top_k is (k, query_block, key_block), but got {}", sizes);
    return TopK{.k = sizes[0], .query_block = sizes[1], .key_block = sizes[2]};
  }
};

template <class Enum>
  requires std::is_enum_v<Enum>
struct Wire<std::optional<Enum>> {
  static constexpr std::string_view kType = "int?", kDefault = "None";
  static c10::IValue write(const std::optional<Enum>& choice) {
    return choice ? c10::IValue(static_cast<int64_t>(*choice)) : c10::IValue();
  }
  static std::optional<Enum> read(const c10::IValue& value) {
    if (value.isNone()) return std::nullopt;
    return static_cast<Enum>(value.toInt());
  }
};

template <class Value>
using WireOf = Wire<std::remove_cvref_t<Value>>;

/// A pattern has become a layout before it reaches an operator, and extras travel in the context.
template <class Value>
constexpr bool kStaysBehind = std::same_as<Value, decltype(AttentionOptions::sparsity)> ||
                              std::same_as<Value, decltype(AttentionOptions::extras)>;

enum class Place : uint8_t { kRequired, kPositional, kKeyword };

/// A selection travels as two arguments: its indices, and (query_block, key_block, sharded).
template <class Optional, class Visit>
void visit_selection(Optional& selection, Place place, const Visit& visit) {
  at::Tensor indices;
  std::vector<int64_t> blocks;
  if (selection) {
    indices = selection->indices;
    blocks = {selection->query_block, selection->key_block, selection->sharded ? 1 : 0};
  }
  visit("selection", indices, place);
  visit("selection_blocks", blocks, place);
  if constexpr (!std::is_const_v<Optional>) {
    if (!indices.defined() && blocks.empty()) return;
    require(blocks.size() == 3, "selection_blocks is (query_block, key_block, sharded), but got {}",
            blocks);
    selection = Selection{indices, blocks[0], blocks[1], blocks[2] != 0};
  }
}

/// Calls `visit(name, value, place)` in the schema's order. Callers pass the options up to `kernel`
/// by position, so later ones come last, as keywords.
template <class Arguments, class Visit>
void for_each_argument(Arguments& arguments, Signature signature, const Visit& visit) {
  const bool attends = signature == Signature::kForward || signature == Signature::kBackward;
  const auto options = [&](Place wanted) {
    Place place = Place::kPositional;
    for_each_option([&]<class Row>(const Row& row) {
      auto& value = row.field(arguments.options);
      using Value = std::remove_cvref_t<decltype(value)>;
      if constexpr (std::same_as<Value, std::optional<Selection>>) {
        if (place == wanted) visit_selection(value, place, visit);
      } else if constexpr (!kStaysBehind<Value>) {
        constexpr bool kIsTopK = kRow<Row>.name == "top_k";
        if (place == wanted && !(attends && kIsTopK)) visit(row.name, value, place);
      }
      if constexpr (kRow<Row>.name == "kernel") place = Place::kKeyword;
    });
  };
  if (signature != Signature::kOptionsAlone) {
    visit("q", arguments.q, Place::kRequired);
    visit("k", arguments.k, Place::kRequired);
    visit("v", arguments.v, Place::kRequired);
  }
  options(Place::kPositional);
  if (attends) {
    visit("placement", arguments.placement, Place::kPositional);
    visit("query_positions", arguments.query_positions, Place::kPositional);
    visit("key_positions", arguments.key_positions, Place::kPositional);
  }
  if (signature == Signature::kBackward) {
    visit("grad_out", arguments.backward.grad_out, Place::kRequired);
    visit("out", arguments.backward.forward.out, Place::kRequired);
    visit("lse", arguments.backward.forward.lse, Place::kRequired);
    visit("wants_bias_gradient", arguments.backward.wants_bias_gradient, Place::kRequired);
  }
  if (attends) visit("context", arguments.context, Place::kKeyword);
  if (signature == Signature::kForward) {
    visit("differentiable_lse", arguments.differentiable_lse, Place::kKeyword);
  } else if (signature == Signature::kBackward) {
    visit("grad_lse", arguments.backward.grad_lse, Place::kKeyword);
  }
  options(Place::kKeyword);
}

}  // namespace

std::string schema_of(Signature signature) {
  std::vector<std::string> parts;
  bool has_keywords = false;
  const OperatorArguments any;
  for_each_argument(any, signature, [&](std::string_view name, const auto& value, Place place) {
    using Travel = WireOf<decltype(value)>;
    if (place == Place::kKeyword && !std::exchange(has_keywords, true)) parts.emplace_back("*");
    std::string_view type = Travel::kType;
    if (place == Place::kRequired && type.ends_with('?')) type.remove_suffix(1);
    parts.push_back(fmt::format("{} {}", type, name));
    // Backward has required arguments after its positional options.
    if (place == Place::kKeyword ||
        (place == Place::kPositional && signature != Signature::kBackward)) {
      parts.back() += fmt::format("={}", Travel::kDefault);
    }
  });
  return fmt::format("{}", fmt::join(parts, ", "));
}

torch::jit::Stack to_stack(const OperatorArguments& arguments, Signature signature) {
  torch::jit::Stack stack;
  stack.reserve(2 * std::tuple_size_v<decltype(kOptions)>);
  for_each_argument(arguments, signature,
                    [&](std::string_view /*name*/, const auto& value, Place /*place*/) {
                      stack.push_back(WireOf<decltype(value)>::write(value));
                    });
  return stack;
}

OperatorArguments pop_arguments(torch::jit::Stack& stack, Signature signature) {
  OperatorArguments arguments;
  auto first = stack.end();
  for_each_argument(arguments, signature, [&](const auto&... /*argument*/) { --first; });
  auto next = first;
  for_each_argument(arguments, signature,
                    [&](std::string_view /*name*/, auto& value, Place /*place*/) {
                      value = WireOf<decltype(value)>::read(*next++);
                    });
  stack.erase(first, stack.end());
  return arguments;
}

}  // namespace seqweave::attention
