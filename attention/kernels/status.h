#pragma once

#include <cuda_runtime_api.h>

#define SEQWEAVE_TRY(...) \
  if (const cudaError_t status = (__VA_ARGS__); status != cudaSuccess) return status
