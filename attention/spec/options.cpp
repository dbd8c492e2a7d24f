#include "attention/spec/options.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "attention/layout/layout_state.h"
#include "attention/layout/modes.h"
#include "attention/spec/selection.h"
#include "support/check.h"
#include "support/tensors.h"

namespace seqweave::attention {
namespace {

using Extras = std::map<std::string, Extra>;

struct AnyField {
  template <class Value>
  operator Value&() const&& {
    std::abort();  // Never called, but Clang wants it defined.
  }
};

template <class Struct, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return count_fields<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class Struct>
constexpr size_t count_rows() {
  size_t rows = 0;
  for_each_option_in<Struct>([&](const auto& /*row*/) { ++rows; });
  return rows;
}

static_assert(count_fields<AttentionOptions>() == std::tuple_size_v<decltype(kOptions)>,
              "each field of AttentionOptions needs a row in option_table.h");
static_assert(count_fields<AttentionConfig>() == 1 + count_rows<AttentionConfig>(),
              "each field of AttentionConfig but `types` needs a row in option_table.h");
static_assert(
    count_fields<Gradients>() == 5,
    "attention_backward returns five gradients; a sixth needs a way through the operator");

template <class Value>
bool is_set(const std::optional<Value>& value) {
  return value.has_value();
}
bool is_set(const at::Tensor& tensor) {
  return tensor.defined();
}
bool is_set(const Extras& extras) {
  return !extras.empty();
}

/// Whether ignoring the value would change the result, or the kernel.
template <class Value>
bool is_in_use(const Value& value, const Value& neutral) {
  if constexpr (requires { +*value; }) {
    return value && value != neutral;
  } else if constexpr (std::same_as<Value, std::optional<Kernel>>) {
    return value.value_or(Kernel::kAuto) != Kernel::kAuto;
  } else {
    return is_set(value);
  }
}

template <class Value>
void fill(Value& value, const Value& fallback) {
  if (!is_set(value)) value = fallback;
}
void fill(Extras& extras, const Extras& fallback) {
  extras.insert(fallback.begin(), fallback.end());
}

template <class Number>
std::string text_of(const std::optional<Number>& number) {
  return number ? fmt::to_string(*number) : "unset";
}
std::string text_of(const std::optional<WindowSides>& sides) {
  return sides ? fmt::format("({}, {})", sides->left, sides->right) : "unset";
}
std::string text_of(const std::optional<Kernel>& kernel) {
  return std::string(kernel_name(kernel.value_or(Kernel::kAuto)));
}
std::string text_of(const std::optional<BlockLayout>& layout) {
  return layout ? fmt::format("layout {:016x}", layout->state().table().hash()) : "none";
}
std::string text_of(const std::optional<SparsityConfig>& sparsity) {
  return sparsity ? fmt::format("layout pattern {:016x}", layout::hash_of(*sparsity)) : "none";
}
/// Less its device's index, which differs between ranks.
std::string text_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return "none";
  return fmt::format("{} {} on {}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec(),
                     c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true),
                     needs_gradient(tensor) ? " with a gradient" : "");
}
/// Less the rows of a sharded one, which differ between ranks.
std::string text_of(const std::optional<Selection>& selection) {
  if (!selection) return "none";
  const at::Tensor& indices = selection->indices;
  const bool has_own_rows = selection->sharded && indices.defined() && indices.dim() == 4;
  return fmt::format("{}{} in blocks of {} x {}", selection->sharded ? "sharded " : "",
                     text_of(has_own_rows ? indices.narrow(2, 0, 0) : indices),
                     selection->query_block, selection->key_block);
}
std::string text_of(const std::optional<TopK>& rule) {
  return rule ? fmt::format("TopK({}, {}, {})", rule->k, rule->query_block, rule->key_block)
              : "none";
}
std::string text_of(const std::optional<ProductPrecision>& precision) {
  return precision == ProductPrecision::kEightBit ? "8bit" : "full";
}
/// Only the names: the values are a plug-in's business, and may well differ between ranks.
std::string text_of(const Extras& extras) {
  std::vector<std::string_view> names;
  names.reserve(extras.size());
  for (const auto& [name, value] : extras) names.push_back(name);
  return fmt::format("{}", names);
}

void check(std::string_view /*name*/, const auto& /*value*/, AnyValue /*rule*/,
           const AttentionSpec& /*spec*/) {}

template <class Number>
void check(std::string_view name, const std::optional<Number>& number, const Range& range,
           const AttentionSpec& /*spec*/) {
  if (!number || range.contains(static_cast<double>(*number))) return;
  fail("{} must be {}, got {}; leave it unset for the default", name, range.text, *number);
}

void check(std::string_view /*name*/, const std::optional<WindowSides>& sides, Sides /*rule*/,
           const AttentionSpec& /*spec*/) {
  if (!sides || Sides::contains(*sides)) return;
  fail("each side of the window must be {}, got {}", Sides::kText, text_of(sides));
}

bool holds(const at::Tensor& tensor, Array::Elements elements) {
  const at::ScalarType type = tensor.scalar_type();
  switch (elements) {
    case Array::kBool:
      return type == at::kBool;
    case Array::kInteger:
      return at::isIntegralType(type, /*includeBool=*/false);
    case Array::kInt64:
      return type == at::kLong;
    case Array::kFloatingPoint:
      break;
  }
  return at::isFloatingType(type);
}

void check(std::string_view name, const at::Tensor& tensor, const Array& array,
           const AttentionSpec& spec) {
  if (!tensor.defined()) return;
  constexpr std::array kElements{"bool", "integer", "int64", "floating-point"};
  const std::array<int64_t, 5> size_of{0, spec.batch, spec.num_heads, spec.queries.length,
                                       spec.keys.length};
  std::vector<int64_t> whole;
  for (const Array::Axis axis : array.axes) {
    if (axis != Array::kNone) whole.push_back(size_of.at(axis));
  }
  if (whole.empty()) {
    require(holds(tensor, array.elements) && tensor.numel() == 1, "{} must be one {}, got {}", name,
            kElements.at(array.elements), tensor);
    return;
  }
  const auto fits = [&](int64_t size, int64_t wanted) {
    return size == wanted || (size == 1 && array.broadcasts);
  };
  const std::span<const int64_t> shortest =
      std::span(whole).subspan(array.may_lack_first_axis ? 1 : 0);
  if (holds(tensor, array.elements) && (std::ranges::equal(tensor.sizes(), whole, fits) ||
                                        std::ranges::equal(tensor.sizes(), shortest, fits))) {
    return;
  }
  fail(
      "{} must be {} {}{}{}{}{}, got {}; options cover the whole sequence and all the model's "
      "heads",
      name, kElements.at(array.elements),
      array.may_lack_first_axis ? fmt::format("[{}] or ", fmt::join(shortest, ", ")) : "", whole,
      array.broadcasts ? ", where any size may be 1" : "", array.note.empty() ? "" : ", ",
      array.note, tensor);
}

void check(std::string_view name, const at::Tensor& spans, Spans /*rule*/,
           const AttentionSpec& spec) {
  if (!spans.defined()) return;
  require(holds(spans, Array::kInteger) && spans.dim() == 4 &&
              (spans.size(0) == 1 || spans.size(0) == spec.batch) &&
              spans.size(1) == spec.keys.length && (spans.size(2) == 1 || spans.size(2) == 2) &&
              spans.size(3) == 2,
          "{} must be integer [{}, {}, 1 or 2, 2], the start and the end of the queries that see "
          "each key, got {}; options cover the whole sequence",
          name, spec.batch == 1 ? "1" : fmt::format("{} or 1", spec.batch), spec.keys.length,
          spans);
}

void check(std::string_view /*name*/, const auto& choice, Blocks /*rule*/,
           const AttentionSpec& spec) {
  if (choice) check_blocks(*choice, spec);
}

std::optional<Features::Missing> first_missing_shape(const Features& features,
                                                     const AttentionSpec& spec) {
  const auto missing = [](std::string_view name, std::string value) {
    return Features::Missing{.name = name, .value = std::move(value), .is_option = false};
  };
  if (spec.queries.length != spec.keys.length && !features.has(kUnequalLengths)) {
    return missing(kUnequalLengths,
                   fmt::format("{} queries and {} keys", spec.queries.length, spec.keys.length));
  }
  if (spec.v.width != spec.k.width && !features.has(kValueDim)) {
    return missing(kValueDim,
                   fmt::format("a head dim of {} for k and {} for v", spec.k.width, spec.v.width));
  }
  const at::Tensor& slopes = spec.options.alibi_slopes;
  if (slopes.defined() && slopes.dim() > 1 && !features.has(kSampleSlopes)) {
    return missing(kSampleSlopes, fmt::format("alibi_slopes of {}", slopes.sizes().vec()));
  }
  return std::nullopt;
}

}  // namespace

AttentionOptions merge(AttentionOptions options, const AttentionOptions& defaults) {
  // A layout, a selection or a window in either form replaces a default in either form.
  const bool has_selection = options.selection || options.top_k;
  const bool has_layout = options.layout || options.sparsity;
  const bool has_window = options.window || options.window_sides;
  for_each_option([&]<class Row>(const Row& row) {
    constexpr bool kIsLayout = kRow<Row>.feature == "layout";
    constexpr bool kIsSelection = kRow<Row>.feature == "selection";
    constexpr bool kIsWindow = kRow<Row>.name == "window" || kRow<Row>.name == "window_sides";
    if ((has_layout && kIsLayout) || (has_selection && kIsSelection) || (has_window && kIsWindow)) {
      return;
    }
    fill(row.field(options), row.field(defaults));
  });
  return options;
}

AttentionOptions neutral_options(int64_t head_dim) {
  return {.causal = false,
          .scale = 1 / std::sqrt(static_cast<double>(head_dim)),
          .dropout = 0,
          .deterministic = false};
}

void check_options(const AttentionSpec& spec) {
  check_option_devices(spec.options, spec.device);
  for_each_option(
      [&](const auto& row) { check(row.name, row.field(spec.options), row.rule, spec); });
  check_no_gradient_is_lost(spec.options);
}

void check_option_devices(const AttentionOptions& options, c10::Device device) {
  for_each_tensor(options, [&](const auto& row, const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.device() == device) return;
    fail("{} must be on the device of q, {}, but it is {}", row.name, device.str(), tensor);
  });
}

void check_no_gradient_is_lost(const AttentionOptions& options) {
  for_each_tensor(options, []<class Row>(const Row& row, const at::Tensor& tensor) {
    require(Row::template kIsIn<Gradients> || !needs_gradient(tensor),
            "{} gets no gradient; detach it, or pass what is learned as a bias", row.name);
  });
}

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled();
}

bool needs_gradient(std::span<const at::Tensor> inputs, const AttentionOptions& options) {
  bool any = std::ranges::any_of(inputs, [](const at::Tensor& x) { return needs_gradient(x); });
  for_each_tensor(options, [&](const auto& /*row*/, const at::Tensor& tensor) {
    any |= needs_gradient(tensor);
  });
  return any;
}

void check_is_differentiable(const AttentionOptions& options) {
  require(options.precision != ProductPrecision::kEightBit,
          "8-bit precision is for inference, but an input needs a gradient; turn autograd off, or "
          "leave precision unset");
}

void outline(const AttentionOptions& options,
             const std::function<void(std::string_view, const std::string&)>& visit) {
  for_each_option([&](const auto& row) { visit(row.name, text_of(row.field(options))); });
}

Features::Features(std::vector<std::string> names) : names_(std::move(names)) {
  std::vector<std::string_view> known;
  for_each_option([&](const auto& row) {
    if (row.feature == row.name) known.push_back(row.name);
  });
  known.insert(known.end(), {kParts, kRing, kUnevenGroups, kUnequalLengths, kValueDim,
                             kSampleSlopes, kLseGradient});
  for (const std::string& name : names_) {
    require(std::ranges::count(known, name) > 0, "\"{}\" is no feature; the features are {}", name,
            fmt::join(known, ", "));
  }
}

bool Features::has(std::string_view name) const {
  return std::ranges::find(names_, name) != names_.end() || (name == kParts && has(kRing));
}

std::optional<Features::Missing> Features::first_missing(const AttentionSpec& spec) const {
  const AttentionOptions neutral = neutral_options(spec.q.width);
  std::optional<Missing> missing;
  for_each_option([&](const auto& row) {
    const auto& value = row.field(spec.options);
    if (!missing && !row.feature.empty() && is_in_use(value, row.field(neutral)) &&
        !has(row.feature)) {
      missing = Missing{.name = row.feature, .value = text_of(value)};
    }
  });
  return missing ? missing : first_missing_shape(*this, spec);
}

}  // namespace seqweave::attention
