// What a forward kernel does with a warp's finished rows.
#pragma once

#include "attention/kernels/common/results.cuh"
#include "attention/kernels/sm90/scratch.cuh"

namespace seqweave::kernels::sm90 {

/// Leaves this part's result. For the last part to do so it returns true, and the whole item's
/// result.
template <int kColumns>
__device__ __forceinline__ bool merge(const Partials& partials, RegisterTile<1, kColumns>& out,
                                      float (&lse)[2]) {
  constexpr int kLse = 2 * kColumns;
  partials.write(partials.own_part(), 0, out);
  partials.write(partials.own_part(), kLse, {lse[0], lse[1]});
  if (!partials.arrive(0, partials.count())) return false;

  float shift[2] = {-INFINITY, -INFINITY};
  for (int part = 0; part < partials.count(); ++part) {
    const float4 other = partials.read(part, kLse);
    shift[0] = fmaxf(shift[0], other.x);
    shift[1] = fmaxf(shift[1], other.y);
  }
  for (float& value : shift) value = value == -INFINITY ? 0 : value;
  float sum[2] = {};
  out = {};
  for (int part = 0; part < partials.count(); ++part) {
    const float4 other = partials.read(part, kLse);
    const float weight[2] = {__expf(other.x - shift[0]), __expf(other.y - shift[1])};
    partials.add(part, 0, weight, out);
    sum[0] += weight[0];
    sum[1] += weight[1];
  }
  // A sum is 0 for a row with no key, and at least 1 otherwise.
  out.for_each([&](float& value, int, int, int i) {
    value = __fdividef(value, fmaxf(sum[Fragment::half(i)], 1));
  });
  lse[0] = shift[0] + __logf(sum[0]);
  lse[1] = shift[1] + __logf(sum[1]);
  return true;
}

/// Joins the rows with the item's other parts, the sinks and earlier calls' sums, and stores them.
/// `type` is an element of the output, or its `DataType` in a kernel that serves both.
template <ptx::Evict kEvict = ptx::Evict::kNormally, int kColumns, class Item, class Type>
__device__ __forceinline__ void deliver(RegisterTile<1, kColumns>& out, LogSumExp<1>& lse,
                                        const AttentionParams& params, const Scratch& scratch,
                                        const Item& item, int slot, const bool& columns_follow,
                                        Type type) {
  if (item.num_parts > 1 && !merge(Partials(scratch, item, slot), out, lse.at[0])) return;
  if (params.sinks != nullptr) lse.add_sink(params.sinks[item.head], out);
  float* lse_of_head = params.lse + params.first_row(item.sample, item.head);
  if (params.out.sums != nullptr) {
    SlotSums(params.out, item.sample, item.head, item.owned.slots[slot])
        .merge<kColumns>(out.at[0], lse.at[0], lse_of_head, columns_follow);
    return;
  }
  item.owned.store(lse, slot, lse_of_head);
  const auto store = [&]<class Element>(Element) {
    store_slot<Element, kEvict>(out.at[0], params.out, item.sample, item.head,
                                item.owned.slots[slot]);
  };
  if constexpr (std::is_same_v<Type, DataType>) {
    type == DataType::kFloat16 ? store(__half{}) : store(__nv_bfloat16{});
  } else {
    store(type);
  }
}

}  // namespace seqweave::kernels::sm90
