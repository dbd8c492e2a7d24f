cmake_minimum_required(VERSION 3.22)
project(Seqweave VERSION 0.2.0 LANGUAGES CXX)

set(SEQWEAVE_CUDA AUTO CACHE STRING "Build the GPU code: ON, OFF, AUTO or DEFERRED")
set(SEQWEAVE_CUDA_ARCHITECTURES native CACHE STRING
  "GPUs to compile for: native, all, or a list such as 80-real;90a-real")
option(SEQWEAVE_MPI "Build the MPI mesh and the seqweave program" ON)
option(SEQWEAVE_PYTHON "Build the library that the Python package loads" ON)
option(SEQWEAVE_TESTS "Build the tests and benchmarks" OFF)
option(SEQWEAVE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

include(GNUInstallDirs)
if(SKBUILD)
  include(PythonTorch)
endif()
find_package(LibTorch 2.6 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
# CMake leaves a LibTorch inside the source tree, in .venv say, out of the installed search path.
get_filename_component(CMAKE_INSTALL_RPATH "${LibTorch_c10}" DIRECTORY)
include(Cuda)
if(seqweave_with_cuda)
  message(STATUS "Seqweave: CUDA architectures ${seqweave_architectures}, NCCL ${seqweave_with_nccl}")
else()
  message(STATUS "Seqweave: no CUDA")
endif()

# What every target of this project compiles with. fmt is header-only because LibTorch ships the
# headers of another version.
add_library(seqweave_internal INTERFACE)
target_include_directories(seqweave_internal INTERFACE
  "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(seqweave_internal INTERFACE fmt::fmt-header-only)
# Code that knows nothing of torch must still have its std::string, which in 2.6 is the old one.
target_compile_definitions(seqweave_internal INTERFACE
  $<TARGET_PROPERTY:LibTorch::LibTorch,INTERFACE_COMPILE_DEFINITIONS>)
target_compile_options(seqweave_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${SEQWEAVE_WERROR}>:-Werror>>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SEQWEAVE_WERROR}>>:--Werror=all-warnings>")

add_library(seqweave SHARED support/differentiable.cpp support/held_exception.cpp)
add_library(Seqweave::seqweave ALIAS seqweave)
# Option structs grow with each minor release, so a binary must not load the library of another.
set_target_properties(seqweave PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(seqweave PUBLIC cxx_std_20)
target_include_directories(seqweave PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(seqweave PUBLIC LibTorch::LibTorch PRIVATE $<BUILD_INTERFACE:seqweave_internal>)
# The library calls its own functions directly. Going through the PLT would slow a small call.
target_link_options(seqweave PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)

if(SEQWEAVE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Use MPI's C interface only")
  find_package(MPI REQUIRED COMPONENTS CXX)
  target_compile_definitions(seqweave PUBLIC SEQWEAVE_WITH_MPI OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(seqweave PUBLIC MPI::MPI_CXX)
endif()

add_subdirectory(attention)
add_subdirectory(comm)
add_subdirectory(src/config)
add_subdirectory(src)

if(SEQWEAVE_MPI)
  add_subdirectory(launcher)
endif()

if(SEQWEAVE_PYTHON)
  add_subdirectory(python)
endif()

if(SEQWEAVE_TESTS)
  if(NOT SEQWEAVE_MPI)
    message(FATAL_ERROR "SEQWEAVE_TESTS needs SEQWEAVE_MPI.")
  endif()
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()

include(Install)
