#include "launcher/gpu.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <bit>

namespace seqweave::launcher::gpu {

int count() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess ? devices : 0;
}

std::string why_none() {
  int devices = 0;
  return cudaGetErrorString(cudaGetDeviceCount(&devices));
}

void make_current(int index) {
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(at::kCUDA);
}

Uuid uuid() {
  return std::bit_cast<Uuid>(at::cuda::getCurrentDeviceProperties()->uuid);
}

std::string name() {
  return at::cuda::getCurrentDeviceProperties()->name;
}

int major_version() {
  return at::cuda::getCurrentDeviceProperties()->major;
}

void synchronize() {
  c10::cuda::device_synchronize();
}

void reset_peak_memory() {
  c10::cuda::CUDACachingAllocator::resetPeakStats(c10::cuda::current_device());
}

int64_t peak_memory_bytes() {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device())
      .allocated_bytes.front()
      .peak;
}

}  // namespace seqweave::launcher::gpu
