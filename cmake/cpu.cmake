# The CPU kernels. Only the files that need a wider instruction set are compiled for it.
set(cpu "${CMAKE_CURRENT_LIST_DIR}/../csrc/cpu")
add_library(probe_cpu OBJECT ${cpu}/scan.cc ${cpu}/sharing.cc ${cpu}/dispatch.cc ${cpu}/portable.cc)
target_link_libraries(probe_cpu PUBLIC Threads::Threads)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(probe_cpu PRIVATE ${cpu}/avx2.cc ${cpu}/avx512.cc)
  target_compile_definitions(probe_cpu PRIVATE PROBE_WITH_X86)
  set_source_files_properties(${cpu}/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${cpu}/avx512.cc PROPERTIES
    COMPILE_OPTIONS "-mavx512bw;-mavx512vbmi;-mavx512bitalg;-mgfni")
endif()
