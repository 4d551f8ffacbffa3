// What the parts of the stand-in driver share. Host memory serves as device memory.
//
// It is stricter than a GPU wherever that shows a mistake: work runs only when something waits for
// it, no stream waits for another unless told to, and new memory is full of rubbish.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

// Something that a stream does. `kind`, `detail` and `bytes` are what the log shows of it.
struct Work {
  std::string kind, detail;
  size_t bytes = 0;
  std::function<void()> run;
};

}  // namespace stand_in

struct CUstream_st {
  CUcontext context;
  std::deque<std::function<void()>> pending;
  uint64_t started = 0;  // how many pieces of work have left `pending`
  CUgraph capture = nullptr;
  CUstreamCaptureMode capture_mode;
};

struct CUctx_st {
  int device;
  std::vector<CUstream> streams{new CUstream_st{this}};  // the default stream first
};

struct CUmod_st {
  CUcontext context;  // none for the runtime's modules, which are in every context
  const char* image;
};

struct CUfunc_st {
  CUmod_st module;
  std::string name;
  void* translation = nullptr;
  uint64_t threads = 0;  // of all its launches so far
};

namespace stand_in {

// calls.cc

// What a call needs; each includes the ones before it.
enum Needs { kNothing, kInit, kContext, kNoCapture };

std::recursive_mutex& Mutex();
CUresult Admit(const char* function, Needs needs);
void Count(const std::string& name);
void Log(const Work& work, bool in_graph = false);
int Setting(const std::string& name);
// Ends the process: wrong numbers must not pass for right ones.
[[noreturn]] void CannotRun(const std::string& what);

// devices.cc
CUcontext CurrentContext();
CUcontext ContextOf(int device);
int DeviceAttribute(CUdevice_attribute attribute);
constexpr size_t kDeviceBytes = size_t{2} << 30;

// memory.cc
void* Allocate(size_t bytes, CUcontext context, CUmemorytype type, bool pooled = false);
Work Copy(void* to, const void* from, size_t bytes);
Work Fill(CUdeviceptr address, uint32_t value, size_t value_bytes, size_t count);

// streams.cc
CUstream Resolve(CUstream stream);
CUresult Enqueue(CUstream stream, const Work& work, bool in_graph = false);
void Finish(CUstream stream);

// graphs.cc
void Capture(CUgraph graph, const Work& work);
bool CaptureForbidsUnsafeCalls();

// modules.cc
std::string ImageAt(const void* image);
Work Kernel(CUfunction function, dim3 grid, dim3 block, void** arguments);

// ptx_kernels.cc
std::function<void()> BindPtx(CUfunction function, dim3 grid, dim3 block, void** arguments);

template <class T, class Value>
CUresult Give(T* destination, Value value) {
  *destination = (T)value;
  return CUDA_SUCCESS;
}

}  // namespace stand_in

// Begins an entry point: counts the call, and refuses it where a driver would or a test said to.
#define ENTER(needs)                             \
  const std::lock_guard lock(stand_in::Mutex()); \
  if (const CUresult refusal = stand_in::Admit(__func__, stand_in::needs)) return refusal

// An entry point that has nothing to do on the host.
#define ACCEPT(function, ...)      \
  CUresult function(__VA_ARGS__) { \
    ENTER(kInit);                  \
    return CUDA_SUCCESS;           \
  }
