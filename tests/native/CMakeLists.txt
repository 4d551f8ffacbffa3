cmake_minimum_required(VERSION 3.24)
project(probe_sanitized LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
include_directories(../../csrc)
find_package(Threads REQUIRED)
include(../../cmake/cpu.cmake)

add_executable(sanitized sanitized.cc ../../csrc/storage/packing.cc)
target_link_libraries(sanitized PRIVATE probe_cpu)
