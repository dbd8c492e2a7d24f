target_sources(seqweave PRIVATE
  agreement.cpp c10d/message_router.cpp c10d/process_group_transport.cpp communicator.cpp)

if(NOT SEQWEAVE_MPI)
  return()
endif()

find_package(Threads REQUIRED)
target_sources(seqweave PRIVATE mpi/mpi_transport.cpp nccl/channel.cpp nccl/supervisor.cpp)
target_link_libraries(seqweave PRIVATE ${CMAKE_THREAD_LIBS_INIT} ${CMAKE_DL_LIBS})
if(seqweave_with_nccl)
  target_sources(seqweave PRIVATE nccl/api.cpp)
  target_include_directories(seqweave SYSTEM BEFORE PRIVATE "${SEQWEAVE_NCCL_INCLUDE_DIR}")
else()
  target_sources(seqweave PRIVATE nccl/no_api.cpp)
endif()
