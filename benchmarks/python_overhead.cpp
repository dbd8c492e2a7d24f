// The C++ side of python_overhead.py: the same calls, in a loop that never returns to Python.
#include <torch/library.h>

#include "seqweave/attention.h"

namespace {

void attend_repeatedly(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                       int64_t calls) {
  const seqweave::LocalAttention attention = seqweave::flash_attention();
  for (int64_t call = 0; call < calls; ++call) attention(q, k, v, {.causal = true});
}

}  // namespace

TORCH_LIBRARY(seqweave_benchmark, library) {
  library.def("attend_repeatedly", attend_repeatedly);
}
