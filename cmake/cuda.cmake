# Defines the object library probe_cuda and the module _cuda, where something can compile the
# kernels. The kernels are embedded as a fatbin and launched through the driver, so the host code
# is plain C++ and nothing links to a CUDA library.

set(cuda_script "${CMAKE_CURRENT_LIST_DIR}/cuda_fatbin.py")
get_filename_component(csrc "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -B "${cuda_script}" configure
  OUTPUT_VARIABLE cuda_settings OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT cuda_settings cuda_compiler cuda_description cuda_archs cuda_version cuda_include)
if(cuda_compiler STREQUAL "off")
  message(STATUS "probe: CUDA kernels are not built: ${cuda_description}")
  return()
endif()
message(STATUS "probe: CUDA kernels are built by ${cuda_description}")

set(fatbin "${CMAKE_CURRENT_BINARY_DIR}/kernels-${cuda_compiler}-${cuda_version}.fatbin")
file(GLOB kernel_sources "${csrc}/core/*.h" "${csrc}/cuda/*.cu" "${csrc}/cuda/*.cuh")
add_custom_command(
  OUTPUT "${fatbin}"
  COMMAND "${Python_EXECUTABLE}" -B "${cuda_script}" ${cuda_compiler} ${cuda_archs} "${fatbin}"
  DEPENDS ${kernel_sources} "${csrc}/cuda/batch.h" "${csrc}/cuda/gather.h"
  COMMENT "Compiling the CUDA kernels"
  VERBATIM)
set_property(SOURCE "${csrc}/cuda/fatbin.cc" PROPERTY OBJECT_DEPENDS "${fatbin}")
set_property(SOURCE "${csrc}/cuda/fatbin.cc" PROPERTY COMPILE_DEFINITIONS
  "PROBE_FATBIN_PATH=\"${fatbin}\""
  "PROBE_FATBIN_CUDA_VERSION=${cuda_version}"
  "PROBE_FATBIN_DESCRIPTION=\"${cuda_description}\"")

add_library(probe_cuda OBJECT
  "${csrc}/cuda/arrays.cc" "${csrc}/cuda/driver.cc" "${csrc}/cuda/fatbin.cc"
  "${csrc}/cuda/module.cc" "${csrc}/cuda/pinned_rows.cc" "${csrc}/cuda/plan.cc"
  "${csrc}/cuda/ring.cc" "${csrc}/cuda/scan.cc")
target_include_directories(probe_cuda SYSTEM PRIVATE "${cuda_include}")
target_link_libraries(probe_runtime PRIVATE probe_cuda ${CMAKE_DL_LIBS})
target_compile_definitions(probe_runtime PUBLIC PROBE_WITH_CUDA)

pybind11_add_module(_cuda NO_EXTRAS "${csrc}/python/cuda_module.cc")
target_link_libraries(_cuda PRIVATE probe_runtime)
install(TARGETS _cuda LIBRARY DESTINATION probe/_lib)
