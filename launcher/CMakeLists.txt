find_package(CLI11 2 REQUIRED)

# Starting MPI and choosing a device, which the tests share with the program.
add_library(seqweave_job STATIC job.cpp)
target_link_libraries(seqweave_job PUBLIC seqweave seqweave_internal)
if(seqweave_with_cuda)
  target_sources(seqweave_job PRIVATE gpu.cpp)
  target_link_libraries(seqweave_job PRIVATE CUDA::cudart)
else()
  target_sources(seqweave_job PRIVATE no_gpu.cpp)
endif()

add_executable(seqweave_program
  bench.cpp
  check.cpp
  corpus.cpp
  decoder.cpp
  layout.cpp
  main.cpp
  optimizer.cpp
  plan.cpp
  rotary.cpp
  train.cpp
  workload.cpp)
target_link_libraries(seqweave_program PRIVATE seqweave_job CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(train.cpp PROPERTIES
  COMPILE_DEFINITIONS "SEQWEAVE_DEFAULT_DATA=\"${PROJECT_SOURCE_DIR}/docs\"")
set_target_properties(seqweave_program PROPERTIES
  OUTPUT_NAME seqweave
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${CMAKE_INSTALL_RPATH}")
install(TARGETS seqweave_program)
