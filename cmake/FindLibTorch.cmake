# Finds LibTorch, from a wheel or a download, on CMAKE_PREFIX_PATH or at Torch_DIR.
#
# It does not run TorchConfig.cmake, which fails for a CUDA wheel on a machine without the toolkit
# and puts its own CUDA architectures on every target. A project may use both.
#
#   LibTorch::LibTorch    headers and libraries, with the CUDA ones if LibTorch has them
#   LibTorch_VERSION, LibTorch_ROOT_DIR, LibTorch_HAS_CUDA, LibTorch_HAS_NCCL

find_path(LibTorch_CONFIG_DIR TorchConfig.cmake
  HINTS ${Torch_DIR} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATHS ${LibTorch_FALLBACK_DIR} ${CMAKE_SYSTEM_PREFIX_PATH}
  PATH_SUFFIXES Torch share/cmake/Torch
  NO_DEFAULT_PATH)

if(LibTorch_CONFIG_DIR)
  get_filename_component(LibTorch_ROOT_DIR "${LibTorch_CONFIG_DIR}/../../.." ABSOLUTE)
  foreach(name c10 torch_cpu c10_cuda torch_cuda)
    unset(LibTorch_${name})
    find_library(LibTorch_${name} ${name} PATHS "${LibTorch_ROOT_DIR}"
      PATH_SUFFIXES lib lib/${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH NO_CACHE)
  endforeach()
  file(STRINGS "${LibTorch_CONFIG_DIR}/TorchConfigVersion.cmake" _libtorch_line
    REGEX "set\\(PACKAGE_VERSION \"" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" LibTorch_VERSION "${_libtorch_line}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_ROOT_DIR LibTorch_c10 LibTorch_torch_cpu
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Put LibTorch, or the folder of Python's torch package, on CMAKE_PREFIX_PATH.")
if(NOT LibTorch_FOUND)
  return()
endif()

set(LibTorch_HAS_CUDA OFF)
set(LibTorch_HAS_NCCL OFF)
if(LibTorch_torch_cuda AND LibTorch_c10_cuda)
  set(LibTorch_HAS_CUDA ON)
  file(STRINGS "${LibTorch_CONFIG_DIR}/../Caffe2/Caffe2Targets.cmake" _libtorch_line
    REGEX "USE_C10D_NCCL")
  if(_libtorch_line)
    set(LibTorch_HAS_NCCL ON)
  endif()
endif()

if(NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_ROOT_DIR}/include" "${LibTorch_ROOT_DIR}/include/torch/csrc/api/include")
  file(STRINGS "${LibTorch_CONFIG_DIR}/TorchConfig.cmake" _libtorch_line REGEX "_GLIBCXX_USE_CXX11_ABI=0")
  if(_libtorch_line)
    target_compile_definitions(LibTorch::LibTorch INTERFACE _GLIBCXX_USE_CXX11_ABI=0)
  endif()
  if(LibTorch_HAS_CUDA)
    # libtorch_cuda registers its operators when loaded, whether or not a symbol of it is used.
    target_link_libraries(LibTorch::LibTorch INTERFACE
      "-Wl,--push-state,--no-as-needed" "${LibTorch_torch_cuda}" "-Wl,--pop-state"
      "${LibTorch_c10_cuda}")
    # The linker would check it against an older NCCL in the toolkit's folder, not the one it loads.
    target_link_options(LibTorch::LibTorch INTERFACE LINKER:--allow-shlib-undefined)
  endif()
  target_link_libraries(LibTorch::LibTorch INTERFACE "${LibTorch_torch_cpu}" "${LibTorch_c10}")
endif()
