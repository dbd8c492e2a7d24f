#include "attention/backends/aten/key_spans.h"

#include <ATen/ops/arange.h>

#include <algorithm>

namespace seqweave::attention {
namespace {

using kernels::Interval;
using kernels::kMaxSequenceLength;
using kernels::kSlotTokens;

KeySpans intersection(const KeySpans& a, const KeySpans& b) {
  if (!a.starts.defined()) return b;
  return {.starts = a.starts.maximum(b.starts), .ends = a.ends.minimum(b.ends)};
}

}  // namespace

KeySpans key_spans(const AttentionSpec& spec) {
  const AttentionOptions& options = spec.options;
  KeySpans spans;
  if (options.seen_by.defined()) {
    const at::Tensor given = options.seen_by.to(at::kLong).clamp(0, spec.queries.length);
    spans = {.starts = given.select(3, 0), .ends = given.select(3, 1)};
  }
  if (options.document_ids.defined()) {
    const at::Tensor bounds = document_bounds(options.document_ids).to(at::kLong);
    spans = intersection(spans, {.starts = bounds.narrow(2, 0, 1), .ends = bounds.narrow(2, 1, 1)});
  }
  if (options.key_mask.defined()) {
    const at::Tensor ends = options.key_mask.to(at::kLong).mul(spec.queries.length).unsqueeze(2);
    spans = intersection(spans, {.starts = ends.new_zeros(ends.sizes()), .ends = ends});
  }
  return spans;
}

KeySpans key_spans_in_band(const AttentionSpec& spec) {
  const kernels::Band band = band_of(spec);
  const at::Tensor keys = at::arange(spec.keys.length, at::device(spec.device).dtype(at::kLong))
                              .view({1, spec.keys.length, 1});
  return intersection(key_spans(spec),
                      {.starts = keys.sub(band.after).clamp(0, spec.queries.length),
                       .ends = keys.add(band.before + 1).clamp(0, spec.queries.length)});
}

SlotSpans::SlotSpans(const KeySpans& spans) {
  if (!spans.starts.defined() || !spans.starts.is_cpu()) return;
  const auto starts = spans.starts.accessor<const int64_t, 3>();
  const auto ends = spans.ends.accessor<const int64_t, 3>();
  const int slots = kernels::ceil_div(static_cast<int>(starts.size(1)), kSlotTokens);
  spans_per_key_ = starts.size(2);
  hulls_.assign(slots * spans_per_key_, {0, 0});
  latest_end_so_far_.assign(slots, 0);
  earliest_start_from_.assign(slots, kMaxSequenceLength);
  for (int64_t sample = 0; sample < starts.size(0); ++sample) {
    for (int64_t key = 0; key < starts.size(1); ++key) {
      for (int64_t n = 0; n < spans_per_key_; ++n) {
        const Interval span{static_cast<int>(starts[sample][key][n]),
                            static_cast<int>(ends[sample][key][n])};
        if (span.size() == 0) continue;
        const int64_t slot = key / kSlotTokens;
        hulls_[slot * spans_per_key_ + n] = span.hull(hulls_[slot * spans_per_key_ + n]);
        latest_end_so_far_[slot] = std::max(latest_end_so_far_[slot], span.end);
        earliest_start_from_[slot] = std::min(earliest_start_from_[slot], span.begin);
      }
    }
  }
  for (int slot = 1; slot < slots; ++slot) {
    latest_end_so_far_[slot] = std::max(latest_end_so_far_[slot], latest_end_so_far_[slot - 1]);
    int& earliest = earliest_start_from_[slots - 1 - slot];
    earliest = std::min(earliest, earliest_start_from_[slots - slot]);
  }
}

bool SlotSpans::may_see(Interval queries, int slot) const {
  if (spans_per_key_ == 0) return true;
  const auto first = hulls_.begin() + slot * spans_per_key_;
  return std::any_of(first, first + spans_per_key_,
                     [&](Interval hull) { return hull.intersect(queries).size() > 0; });
}

Interval SlotSpans::reach(Interval queries) const {
  if (spans_per_key_ == 0) return {0, kMaxSequenceLength};
  const auto first = std::ranges::upper_bound(latest_end_so_far_, queries.begin);
  const auto end = std::ranges::lower_bound(earliest_start_from_, queries.end);
  return {static_cast<int>(first - latest_end_so_far_.begin()) * kSlotTokens,
          static_cast<int>(end - earliest_start_from_.begin()) * kSlotTokens};
}

}  // namespace seqweave::attention
