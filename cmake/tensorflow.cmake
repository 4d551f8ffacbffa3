# The custom op. It loads only in the minor version it was built against, which its name records.
set(wanted ON)
if(NOT "$ENV{PROBE_TF_OP}" STREQUAL "")
  set(wanted "$ENV{PROBE_TF_OP}")
endif()
option(PROBE_TF_OP "Build the TensorFlow op" ${wanted})
if(PROBE_TF_OP)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_tensorflow.py"
    OUTPUT_VARIABLE tensorflow OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT tensorflow)
  message(STATUS "probe: not building the TensorFlow op")
  return()
endif()

list(POP_FRONT tensorflow version headers framework)
message(STATUS "probe: building the op for TensorFlow ${version}")
add_library(probe_tf MODULE EXCLUDE_FROM_ALL csrc/tf/record_op.cc csrc/tf/state_ops.cc)
set_target_properties(probe_tf PROPERTIES
  OUTPUT_NAME "probe_tf_${version}" CXX_VISIBILITY_PRESET hidden
  UNITY_BUILD ON)  # TensorFlow's headers take most of the time
target_include_directories(probe_tf SYSTEM PRIVATE "${headers}")
target_compile_options(probe_tf PRIVATE ${tensorflow} -O1)
target_link_libraries(probe_tf PRIVATE probe_runtime "${framework}")

# Built while installing, so that headers it does not compile against cost only this route.
install(CODE "
  execute_process(COMMAND \"${CMAKE_COMMAND}\" --build \"${CMAKE_BINARY_DIR}\" --target probe_tf
                  RESULT_VARIABLE failed)
  if(failed)
    message(WARNING \"probe: the op does not build against TensorFlow ${version}; skipping it\")
  endif()")
install(FILES $<TARGET_FILE:probe_tf> DESTINATION probe/_lib OPTIONAL)
