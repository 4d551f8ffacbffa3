cmake_minimum_required(VERSION 3.24)
project(probe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One copy of the kernels and the rings, which all the adapters share.
include(cmake/cpu.cmake)
add_library(probe_runtime SHARED
  csrc/ring/backlog.cc csrc/ring/host_ring.cc csrc/ring/peaks.cc csrc/ring/site.cc)
target_link_libraries(probe_runtime PRIVATE probe_cpu)
install(TARGETS probe_runtime DESTINATION probe/_lib)
include(cmake/cuda.cmake)

# Each adapter is a binary of its own, so that one failing to load leaves the rest working.
pybind11_add_module(_core NO_EXTRAS
  csrc/python/core_module.cc csrc/python/ring_bindings.cc csrc/storage/packing.cc)
target_link_libraries(_core PRIVATE probe_runtime)
install(TARGETS _core DESTINATION probe/_lib)

include(cmake/xla.cmake)
include(cmake/tensorflow.cmake)
