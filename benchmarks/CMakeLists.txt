add_library(python_overhead MODULE python_overhead.cpp)
target_link_libraries(python_overhead PRIVATE seqweave seqweave_internal)

if(NOT seqweave_with_cuda)
  return()
endif()

add_executable(attention_benchmark attention_benchmark.cpp)
target_link_libraries(attention_benchmark PRIVATE seqweave seqweave_internal CUDA::cudart)

add_executable(kernel_harness kernel_harness.cu)
target_link_libraries(kernel_harness PRIVATE
  seqweave_kernels seqweave_hopper_kernels seqweave_layout seqweave_internal)
