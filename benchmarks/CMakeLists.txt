add_executable(plan_benchmark plan_benchmark.cpp)
target_link_libraries(plan_benchmark PRIVATE seqweave_layout seqweave_internal)

add_library(python_overhead MODULE python_overhead.cpp)
target_link_libraries(python_overhead PRIVATE seqweave seqweave_internal)

if(NOT seqweave_with_cuda)
  return()
endif()

add_executable(kernel_harness harness/main.cu)
target_link_libraries(kernel_harness PRIVATE
  seqweave_kernels seqweave_hopper_kernels seqweave_layout seqweave_internal)
# It forces each shape of the Hopper kernels in turn, which the library's callers cannot.
add_test(NAME kernel_shapes COMMAND kernel_harness check "one_pass|two_passes|narrow")
set_tests_properties(kernel_shapes PROPERTIES SKIP_RETURN_CODE 77)

add_library(simulated_link_kernels OBJECT simulated_link/kernels.cu)
target_link_libraries(simulated_link_kernels PRIVATE seqweave_internal)
add_executable(simulated_link simulated_link/link.cpp simulated_link/main.cpp simulated_link/player.cpp)
target_link_libraries(simulated_link PRIVATE simulated_link_kernels seqweave_job CUDA::cudart)
