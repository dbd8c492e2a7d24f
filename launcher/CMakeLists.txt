find_package(CLI11 2 REQUIRED)
find_package(ZLIB 1.2.9 REQUIRED)

# The formats of checkpoints and data: no torch and no MPI.
add_library(seqweave_storage STATIC
  storage/checkpoint_format.cpp
  storage/corpus.cpp
  storage/crc32.cpp
  storage/data_files.cpp
  storage/data_format.cpp
  storage/file.cpp
  storage/json_lines.cpp
  storage/megatron_index.cpp
  storage/run_folder.cpp
  storage/safetensors.cpp
  storage/token_array.cpp)
target_link_libraries(seqweave_storage
  PUBLIC seqweave_internal nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB)

# Starting MPI, choosing a device and ending in time, which the tests share with the program.
add_library(seqweave_job STATIC
  runtime/gpu_table.cpp
  runtime/job.cpp
  runtime/outcome.cpp
  runtime/output.cpp
  runtime/stop_signal.cpp
  runtime/watchdog.cpp)
target_link_libraries(seqweave_job
  PUBLIC seqweave seqweave_internal
  PRIVATE nlohmann_json::nlohmann_json)
if(seqweave_with_cuda)
  target_sources(seqweave_job PRIVATE runtime/gpu.cpp)
  target_link_libraries(seqweave_job PRIVATE CUDA::cudart ${CMAKE_DL_LIBS})
  list(JOIN seqweave_architectures "\",\"" architectures)
  set_property(SOURCE runtime/gpu.cpp PROPERTY COMPILE_DEFINITIONS
    "SEQWEAVE_ARCHITECTURES=\"${architectures}\"" "SEQWEAVE_WITH_NCCL=$<BOOL:${seqweave_with_nccl}>")
else()
  target_sources(seqweave_job PRIVATE runtime/no_gpu.cpp)
endif()

# The model, its data and its checkpoints.
add_library(seqweave_model STATIC
  training/batches.cpp
  training/checkpoints.cpp
  model/decoder.cpp
  training/optimizer.cpp
  training/training_data.cpp
  model/rotary.cpp
  model/token_ops.cpp
  model/weights.cpp
  commands/workload.cpp)
target_link_libraries(seqweave_model PUBLIC seqweave_storage seqweave_job)
if(seqweave_with_cuda)
  add_library(seqweave_token_kernels OBJECT model/token_kernels.cu)
  target_link_libraries(seqweave_token_kernels PRIVATE seqweave_internal)
  target_sources(seqweave_model PRIVATE model/fused_token_ops.cpp $<TARGET_OBJECTS:seqweave_token_kernels>)
  target_link_libraries(seqweave_model PRIVATE CUDA::cudart)
else()
  target_sources(seqweave_model PRIVATE model/no_fused_token_ops.cpp)
endif()

add_library(seqweave_commands STATIC
  commands/attention_memory.cpp
  commands/bench.cpp
  commands/byte_size.cpp
  commands/check.cpp
  commands/doctor.cpp
  commands/layout.cpp
  commands/memory_check.cpp
  commands/plan.cpp
  commands/splits.cpp
  commands/step_memory.cpp
  commands/train.cpp)
target_link_libraries(seqweave_commands PUBLIC seqweave_model)

add_executable(seqweave_program main.cpp)
target_link_libraries(seqweave_program PRIVATE seqweave_commands CLI11::CLI11)
set_source_files_properties(commands/doctor.cpp PROPERTIES
  COMPILE_DEFINITIONS "SEQWEAVE_VERSION=\"${PROJECT_VERSION}\"")
set_source_files_properties(training/training_data.cpp PROPERTIES
  COMPILE_DEFINITIONS "SEQWEAVE_DEFAULT_DATA=\"${PROJECT_SOURCE_DIR}/docs\"")
set_target_properties(seqweave_program PROPERTIES
  OUTPUT_NAME seqweave
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${CMAKE_INSTALL_RPATH}")
install(TARGETS seqweave_program)
