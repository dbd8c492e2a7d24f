// Every option of attention, once. Merging, checks, the agreement between ranks, allow-lists, saved
// tensors, the operators' schema and the config's keys all follow from this table.
//
// It includes no torch header, so that the config reader can use it.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <limits>
#include <string_view>
#include <tuple>

#include "seqweave/kernel.h"
#include "seqweave/top_k.h"
#include "seqweave/window.h"

namespace seqweave::attention {

/// The rule of an option for which every value of its type is valid.
struct AnyValue {};

/// The rule of a number.
struct Range {
  double least;
  double most;
  std::string_view text;  ///< Completes "... must be".

  [[nodiscard]] constexpr bool contains(double value) const {
    return value >= least && value <= most;
  }
};

/// The rule of a window's two sides.
struct Sides {
  static constexpr std::string_view kText = "at least 0, or -1 for no limit";

  static constexpr bool contains(WindowSides sides) {
    return sides.left >= -1 && sides.right >= -1;
  }
};

/// The rule of the blocks of a selection, given or chosen.
struct Blocks {
  static constexpr int64_t kMost = int64_t{1} << 29;
  static constexpr std::string_view kKeyText = "a multiple of 16, from 16 to 2^29";
  static constexpr std::string_view kQueryText = "1 or a multiple of 16, from 16 to 2^29";

  static constexpr bool fits_keys(int64_t block) {
    return block > 0 && block <= kMost && block % 16 == 0;
  }
  static constexpr bool fits_queries(int64_t block) { return block == 1 || fits_keys(block); }
};

/// The rule of `seen_by`.
struct Spans {};

/// The rule of any other tensor.
struct Array {
  enum Elements : uint8_t { kBool, kInteger, kInt64, kFloatingPoint };
  /// Each is the whole problem's, never one rank's share.
  enum Axis : uint8_t { kNone, kBatch, kHeads, kQueries, kKeys };

  Elements elements;
  std::array<Axis, 4> axes{};  ///< With none, it is one element.
  bool broadcasts = false;     ///< Whether any size may be 1.
  std::string_view note{};     ///< For the error message.
  bool may_lack_first_axis = false;
};

template <class Field, class Rule>
struct Option {
  std::string_view name;
  /// Picks the member of this name from any struct that has one. So an option is a config key if
  /// AttentionConfig has it, and gets a gradient if experimental::Gradients has it.
  Field field;
  Rule rule;
  /// What a backend must declare to be given it. Empty if nothing is lost by ignoring it.
  std::string_view feature;

  template <class Struct>
  static constexpr bool kIsIn = std::invocable<const Field&, Struct&>;
};

template <class Field, class Rule = AnyValue>
constexpr Option<Field, Rule> option(std::string_view name, Field field, Rule rule = {}) {
  return {name, field, rule, name};
}

template <class Row>
constexpr Row part_of(std::string_view feature, const Row& row) {
  return {row.name, row.field, row.rule, feature};
}

#define SEQWEAVE_FIELD(member) \
  #member, [](auto& options) -> decltype((options.member)) { return options.member; }

/// Add rows at the end: the operators take their arguments in this order.
inline constexpr std::tuple kOptions{
    option(SEQWEAVE_FIELD(causal)),
    // Kernels multiply in float32.
    option(SEQWEAVE_FIELD(scale), Range{1e-30, 1e30, "from 1e-30 to 1e30"}),
    option(SEQWEAVE_FIELD(window), Range{1, std::numeric_limits<double>::max(), "at least 1"}),
    option(SEQWEAVE_FIELD(dropout), Range{0, 1 - 0x1p-53, "at least 0 and below 1"}),
    option(SEQWEAVE_FIELD(layout)),
    part_of("layout", option(SEQWEAVE_FIELD(sparsity))),
    option(SEQWEAVE_FIELD(key_mask), Array{.elements = Array::kBool,
                                           .axes = {Array::kBatch, Array::kKeys},
                                           .note = "true for a real key"}),
    option(SEQWEAVE_FIELD(document_ids), Array{Array::kInteger, {Array::kBatch, Array::kKeys}}),
    option(SEQWEAVE_FIELD(bias),
           Array{.elements = Array::kFloatingPoint,
                 .axes = {Array::kBatch, Array::kHeads, Array::kQueries, Array::kKeys},
                 .broadcasts = true}),
    part_of("", option(SEQWEAVE_FIELD(dropout_seed), Array{Array::kInt64})),
    option(SEQWEAVE_FIELD(softcap), Range{1e-6, 1e30, "at least 1e-6 and at most 1e30"}),
    option(SEQWEAVE_FIELD(alibi_slopes), Array{.elements = Array::kFloatingPoint,
                                               .axes = {Array::kBatch, Array::kHeads},
                                               .may_lack_first_axis = true}),
    option(SEQWEAVE_FIELD(sinks), Array{Array::kFloatingPoint, {Array::kHeads}}),
    option(SEQWEAVE_FIELD(deterministic)),
    option(SEQWEAVE_FIELD(kernel)),
    option(SEQWEAVE_FIELD(extras)),
    option(SEQWEAVE_FIELD(window_sides), Sides{}),
    option(SEQWEAVE_FIELD(seen_by), Spans{}),
    option(SEQWEAVE_FIELD(selection), Blocks{}),
    part_of("selection", option(SEQWEAVE_FIELD(top_k), Blocks{})),
    part_of("", option(SEQWEAVE_FIELD(precision))),
};

#undef SEQWEAVE_FIELD

/// A visitor's row as a constant, so that a call need not compare names. Its lambda gives each row
/// a type of its own.
template <class Row>
inline constexpr const Row& kRow = std::get<Row>(kOptions);

template <class Visit>
constexpr void for_each_option(const Visit& visit) {
  std::apply([&](const auto&... row) { (visit(row), ...); }, kOptions);
}

/// The rows for which `Struct` has a member.
template <class Struct, class Visit>
constexpr void for_each_option_in(const Visit& visit) {
  for_each_option([&]<class Row>(const Row& row) {
    if constexpr (Row::template kIsIn<Struct>) visit(row);
  });
}

/// The window of options or of a config, whichever form it has there.
template <class Options>
constexpr WindowSides sides_of_window(const Options& options) {
  if (options.window) return {.left = *options.window - 1, .right = *options.window - 1};
  return options.window_sides.value_or(WindowSides{});
}

/// The values of the option `kernel`.
inline constexpr std::array kKernels{Kernel::kAuto,           Kernel::kHopper,   Kernel::kCudnn,
                                     Kernel::kFlashAttention, Kernel::kPortable, Kernel::kTiled};

}  // namespace seqweave::attention
