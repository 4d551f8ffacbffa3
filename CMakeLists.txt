cmake_minimum_required(VERSION 3.24)
project(probe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

set(kernels probe_cpu)
if(TARGET probe_cuda)
  list(APPEND kernels probe_cuda)
endif()

# Each adapter is a binary of its own, so that one failing to load leaves the rest working.
pybind11_add_module(_core NO_EXTRAS csrc/python/core_module.cc csrc/storage/packing.cc)
target_link_libraries(_core PRIVATE probe_cpu)
install(TARGETS _core DESTINATION probe/_lib)

include(cmake/xla.cmake)
include(cmake/tensorflow.cmake)
