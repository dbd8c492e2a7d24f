target_sources(seqweave PRIVATE
  batch/documents.cpp
  batch/gather.cpp
  batch/sharding.cpp
  exchange/exchange.cpp
  exchange/head_exchange.cpp
  exchange/key_ring.cpp
  exchange/message_format.cpp
  exchange/pipeline.cpp
  exchange/plain_exchange.cpp
  layer/distributed_attention.cpp
  layer/joint_attention.cpp
  layer/layer.cpp
  layer/scheduled_backward.cpp
  layer/scheduled_forward.cpp
  layer/shared_selection.cpp
  mesh/mesh.cpp
  mesh/mesh_shape.cpp
  plan/costs.cpp
  plan/head_plan.cpp
  plan/ring_choice.cpp
  plan/schedule.cpp
  plan/token_plan.cpp
  registry/registry.cpp
  training/host_store.cpp
  training/linear_cross_entropy.cpp
  training/recompute.cpp
  training/training.cpp)

if(SEQWEAVE_MPI)
  target_sources(seqweave PRIVATE mesh/mpi_mesh.cpp)
endif()

if(seqweave_with_cuda)
  add_library(seqweave_logits_kernel OBJECT training/logits_kernel.cu)
  target_link_libraries(seqweave_logits_kernel PRIVATE seqweave_internal)
  target_sources(seqweave PRIVATE training/fused_logits.cpp $<TARGET_OBJECTS:seqweave_logits_kernel>)
else()
  target_sources(seqweave PRIVATE training/no_fused_logits.cpp)
endif()
