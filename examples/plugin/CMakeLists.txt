cmake_minimum_required(VERSION 3.22)
project(SeqweavePluginExample LANGUAGES CXX)

find_package(Seqweave REQUIRED)

add_executable(alibi alibi.cpp)
target_link_libraries(alibi PRIVATE Seqweave::seqweave)
