# The target seqweave_hopper_kernels: sm_90a code if the build is for sm_90, and else a stand-in.

if(NOT seqweave_architectures MATCHES "(^|;)90")
  add_library(seqweave_hopper_kernels OBJECT attention/kernels/sm90/absent.cpp)
  target_link_libraries(seqweave_hopper_kernels PRIVATE seqweave_internal CUDA::cudart)
  return()
endif()

add_library(seqweave_hopper_kernels OBJECT
  attention/kernels/sm90/backward.cu
  attention/kernels/sm90/forward.cu
  attention/kernels/sm90/key_value_gradient.cu
  attention/kernels/sm90/query_gradient.cu
  attention/kernels/sm90/room.cu
  attention/kernels/sm90/tensor_maps.cu)
target_link_libraries(seqweave_hopper_kernels PRIVATE seqweave_internal)
set_target_properties(seqweave_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
seqweave_check_ptxas(seqweave_hopper_kernels)
