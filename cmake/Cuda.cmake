# Decides whether this build has CUDA and NCCL, and for which GPUs.
# Sets seqweave_with_cuda, seqweave_with_nccl and seqweave_architectures.

set(seqweave_with_cuda OFF)
set(seqweave_with_nccl OFF)
# DEFERRED is an OFF that scripts/run chose for want of a GPU, and that the scripts may take back.
if(SEQWEAVE_CUDA AND NOT SEQWEAVE_CUDA STREQUAL "DEFERRED")
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_NVCC_EXECUTABLE AND CUDAToolkit_FOUND AND LibTorch_HAS_CUDA)
    set(seqweave_with_cuda ON)
  elseif(NOT SEQWEAVE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "SEQWEAVE_CUDA needs nvcc 12 or later and a LibTorch built with CUDA.")
  endif()
endif()
if(NOT seqweave_with_cuda)
  return()
endif()

# We share CUDA's structs with PyTorch, and their layout changes between major versions. Unlike
# version.py, the name of the runtime that it links is also there in a LibTorch without Python.
file(STRINGS "${LibTorch_c10_cuda}" runtime REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
if(NOT runtime MATCHES "\\.so\\.([0-9]+)")
  message(WARNING "${LibTorch_c10_cuda} does not say which CUDA it was built with. Make sure that it "
    "was CUDA ${CUDAToolkit_VERSION_MAJOR}, like the toolkit.")
elseif(NOT CMAKE_MATCH_1 EQUAL CUDAToolkit_VERSION_MAJOR)
  message(FATAL_ERROR
    "The CUDA toolkit is version ${CUDAToolkit_VERSION}, but PyTorch ${LibTorch_VERSION} was built "
    "with CUDA ${CMAKE_MATCH_1}. Their major versions must be the same.\n"
    "  toolkit: ${CUDAToolkit_NVCC_EXECUTABLE}\n"
    "  PyTorch: ${LibTorch_ROOT_DIR}\n"
    "Delete the build folder, and then do one of these:\n"
    "  use a PyTorch built with CUDA ${CUDAToolkit_VERSION_MAJOR};\n"
    "  put the nvcc of a CUDA ${CMAKE_MATCH_1} toolkit first on PATH, or pass -DCUDAToolkit_ROOT=<its folder>;\n"
    "  pass -DSEQWEAVE_CUDA=OFF to build for the CPU only.\n")
endif()

if(SEQWEAVE_CUDA_ARCHITECTURES STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${listing}")
  string(REPLACE "." "" wanted "${wanted}")
endif()
execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" --list-gpu-code OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" supported "${listing}")
list(FILTER supported INCLUDE REGEX "^([89].|1..)$")

if(SEQWEAVE_CUDA_ARCHITECTURES STREQUAL "all")
  list(TRANSFORM supported APPEND "-real" OUTPUT_VARIABLE seqweave_architectures)
  list(APPEND seqweave_architectures 80-virtual)
elseif(SEQWEAVE_CUDA_ARCHITECTURES STREQUAL "native")
  set(seqweave_architectures)
  foreach(architecture IN LISTS wanted)
    if(architecture IN_LIST supported)
      list(APPEND seqweave_architectures ${architecture}-real)
    else()
      list(APPEND seqweave_architectures 80)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES seqweave_architectures)
  # On a login node, say: machine code for Ampere and Ada, and PTX for any later GPU.
  if(NOT seqweave_architectures)
    set(seqweave_architectures 80)
  endif()
else()
  set(seqweave_architectures ${SEQWEAVE_CUDA_ARCHITECTURES})
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
set(CMAKE_CUDA_ARCHITECTURES ${seqweave_architectures})
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake before 3.25.2 does not know that nvcc has C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

function(seqweave_check_ptxas target)
  if(SEQWEAVE_WERROR)
    target_compile_options(${target} PRIVATE -Xptxas=-v)
    set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER
      "${PROJECT_SOURCE_DIR}/scripts/check-ptxas;${CMAKE_CUDA_COMPILER_LAUNCHER}")
  endif()
endfunction()

# Only a mesh made from MPI connects NCCL itself. The Python package uses the caller's groups.
if(NOT SEQWEAVE_MPI)
  return()
endif()
# It calls the library that PyTorch has loaded, so prefer the header that came with that.
find_path(SEQWEAVE_NCCL_INCLUDE_DIR nccl.h
  HINTS "${LibTorch_ROOT_DIR}/../nvidia/nccl/include" "${LibTorch_ROOT_DIR}/include"
  PATHS ${CUDAToolkit_INCLUDE_DIRS})
if(SEQWEAVE_NCCL_INCLUDE_DIR)
  set(seqweave_with_nccl ON)
else()
  message(WARNING "nccl.h was not found, so in this build a mesh made from MPI cannot exchange GPU "
    "tensors. Set SEQWEAVE_NCCL_INCLUDE_DIR.")
endif()
