# The XLA handlers, on the FFI headers of the installed jaxlib.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
  message(WARNING "probe: jaxlib is not installed, so the XLA handlers are not built")
  return()
endif()

message(STATUS "probe: building the XLA handlers")
add_library(probe_xla MODULE csrc/xla/handlers.cc)
set_target_properties(probe_xla PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(probe_xla SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(probe_xla PRIVATE probe_runtime)
install(TARGETS probe_xla DESTINATION probe/_lib)
