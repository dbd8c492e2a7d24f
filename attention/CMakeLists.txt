# Layouts, tile plans and kernels know nothing of torch, so they build in seconds.
add_library(seqweave_layout OBJECT
  layout/block_set.cpp
  layout/block_table.cpp
  layout/cells.cpp
  layout/grouping.cpp
  layout/modes.cpp
  layout/strategy.cpp
  layout/tile_plan.cpp)
target_link_libraries(seqweave_layout PRIVATE seqweave_internal)

target_sources(seqweave PRIVATE
  $<TARGET_OBJECTS:seqweave_layout>
  backends/aten/dense.cpp
  backends/aten/key_spans.cpp
  backends/aten/score_rules.cpp
  backends/aten/selection_walk.cpp
  backends/aten/tile.cpp
  backends/aten/tile_walk.cpp
  backends/aten/tiled.cpp
  backends/aten/top_k.cpp
  backends/choice.cpp
  backends/kv_groups.cpp
  layout/block_layout.cpp
  ops/definition.cpp
  ops/dispatch.cpp
  ops/kept_results.cpp
  ops/local_attention.cpp
  ops/node.cpp
  ops/operators.cpp
  ops/schema.cpp
  spec/derived.cpp
  spec/masks.cpp
  spec/options.cpp
  spec/resolve.cpp
  spec/selection.cpp)

if(NOT seqweave_with_cuda)
  target_sources(seqweave PRIVATE backends/cuda/no_cuda.cpp)
  return()
endif()

add_library(seqweave_kernels OBJECT
  kernels/per_token/lists.cu
  kernels/per_token/merge.cu
  kernels/per_token/portable.cu
  kernels/planner/planner.cu
  kernels/sm80/forward.cu
  kernels/sm80/key_value_gradient.cu
  kernels/sm80/query_gradient.cu
  kernels/sm80/row_statistics.cu
  kernels/top_k/screen.cu
  kernels/top_k/top_k.cu)
target_link_libraries(seqweave_kernels PRIVATE seqweave_internal)
seqweave_check_ptxas(seqweave_kernels)

# sm_90a code if the build is for sm_90, and else a stand-in.
if(seqweave_architectures MATCHES "(^|;)90")
  add_library(seqweave_hopper_kernels OBJECT
    kernels/per_token/hopper.cu
    kernels/sm90/backward.cu
    kernels/sm90/eight_bit.cu
    kernels/sm90/eight_bit_operands.cu
    kernels/sm90/forward.cu
    kernels/sm90/key_value_gradient.cu
    kernels/sm90/paired_gradient.cu
    kernels/sm90/query_gradient.cu
    kernels/sm90/room.cu
    kernels/sm90/serial_gradient.cu
    kernels/sm90/tensor_maps.cu)
  target_link_libraries(seqweave_hopper_kernels PRIVATE seqweave_internal)
  set_target_properties(seqweave_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  seqweave_check_ptxas(seqweave_hopper_kernels)
else()
  add_library(seqweave_hopper_kernels OBJECT kernels/sm90/absent.cpp)
  target_link_libraries(seqweave_hopper_kernels PRIVATE seqweave_internal CUDA::cudart)
endif()

target_sources(seqweave PRIVATE
  $<TARGET_OBJECTS:seqweave_kernels>
  $<TARGET_OBJECTS:seqweave_hopper_kernels>
  backends/cuda/backends.cpp
  backends/cuda/device_plan.cpp
  backends/cuda/hopper.cpp
  backends/cuda/kernel_call.cpp
  backends/cuda/per_token.cpp
  backends/cuda/portable.cpp
  backends/cuda/top_k.cpp
  backends/cuda/vendor.cpp
  kernels/per_token/passes.cpp)
target_link_libraries(seqweave PRIVATE CUDA::cudart)
