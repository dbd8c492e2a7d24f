find_package(GTest REQUIRED)

# Configs, layouts, tile plans and file formats: no torch and no MPI.
add_executable(host_tests
  host/cache_test.cpp
  host/config_test.cpp
  host/data_test.cpp
  host/gpu_table_test.cpp
  host/layout_test.cpp
  host/storage_test.cpp
  host/strategy_test.cpp
  host/tile_plan_test.cpp
  ../launcher/runtime/gpu_table.cpp)
target_link_libraries(host_tests PRIVATE
  seqweave_config seqweave_layout seqweave_storage GTest::gtest_main)
add_test(NAME host COMMAND host_tests)

# Everything with tensors. It runs on the GPU where there is one, and starts slowly, so one launch
# runs all cases.
add_executable(mpi_tests
  mpi/backend_test.cpp
  mpi/determinism_test.cpp
  mpi/dropout_test.cpp
  mpi/eight_bit_test.cpp
  mpi/exchange_test.cpp
  mpi/failure_test.cpp
  mpi/harness.cpp
  mpi/joint_test.cpp
  mpi/kernel_test.cpp
  mpi/large_group_test.cpp
  mpi/local_test.cpp
  mpi/main.cpp
  mpi/memory_test.cpp
  mpi/nccl_channel_test.cpp
  mpi/operand_test.cpp
  mpi/overlap_test.cpp
  mpi/planner_test.cpp
  mpi/plugin_test.cpp
  mpi/process_group_test.cpp
  mpi/reference.cpp
  mpi/ring_test.cpp
  mpi/schedule_test.cpp
  mpi/selection_test.cpp
  mpi/token_ops_test.cpp
  mpi/training_test.cpp)
target_link_libraries(mpi_tests PRIVATE seqweave_model GTest::gtest)
if(seqweave_with_cuda)
  target_sources(mpi_tests PRIVATE mpi/graph_test.cpp mpi/per_token_test.cpp)
  target_link_libraries(mpi_tests PRIVATE CUDA::cudart)
endif()
if(seqweave_with_nccl AND LibTorch_HAS_NCCL
    AND EXISTS "${LibTorch_ROOT_DIR}/include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp")
  set_property(SOURCE mpi/process_group_test.cpp PROPERTY COMPILE_DEFINITIONS USE_DISTRIBUTED USE_C10D_NCCL)
  target_include_directories(mpi_tests SYSTEM BEFORE PRIVATE "${SEQWEAVE_NCCL_INCLUDE_DIR}")
endif()

# Small programs that tests/program starts.
foreach(driver decoder_logits faulty_job long_run)
  add_executable(${driver} drivers/${driver}.cpp)
  target_link_libraries(${driver} PRIVATE seqweave_model)
endforeach()
add_executable(step_peak drivers/step_peak.cpp)
target_link_libraries(step_peak PRIVATE seqweave_commands)
if(seqweave_with_nccl)
  add_executable(library_caller drivers/library_caller.cpp)
  target_link_libraries(library_caller PRIVATE seqweave seqweave_internal CUDA::cudart)
  add_library(stopping_nccl MODULE drivers/stopping_nccl.cpp)
  target_include_directories(stopping_nccl SYSTEM PRIVATE
    "${SEQWEAVE_NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(stopping_nccl PRIVATE seqweave_internal ${CMAKE_DL_LIBS})
endif()

set(SEQWEAVE_TEST_RANKS "1;2;3;4" CACHE STRING "The rank counts that the MPI tests run with")
foreach(ranks IN LISTS SEQWEAVE_TEST_RANKS)
  add_test(NAME ranks_${ranks} COMMAND
    "${PROJECT_SOURCE_DIR}/scripts/mpirun" -n ${ranks} $<TARGET_FILE:mpi_tests> --gtest_color=no)
  set_tests_properties(ranks_${ranks} PROPERTIES PROCESSORS ${ranks} TIMEOUT 1200)
endforeach()
if(NOT 8 IN_LIST SEQWEAVE_TEST_RANKS)
  add_test(NAME rings_8 COMMAND "${PROJECT_SOURCE_DIR}/scripts/mpirun" -n 8 $<TARGET_FILE:mpi_tests>
    --gtest_color=no "--gtest_filter=Ring.*:Overlap.*:Memory.*")
  set_tests_properties(rings_8 PROPERTIES PROCESSORS 8 TIMEOUT 1200)
endif()
