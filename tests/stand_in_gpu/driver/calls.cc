// Admitting, counting and logging calls, and the tests' controls over them: see controls.py.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "state.h"

namespace stand_in {
namespace {

int FromEnvironment(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

struct Calls {
  std::recursive_mutex mutex;
  std::map<std::string, int> counts, failures;
  std::map<std::string, int> settings = {{"gpus", FromEnvironment("STAND_IN_GPUS", 2)},
                                         {"trace", FromEnvironment("STAND_IN_TRACE", 0)},
                                         {"version", 13000},
                                         {"multiprocessors", 3}};
  std::string log, taken;
  bool initialised = false;
};

// Never destroyed: TensorFlow's threads call on while the process exits.
Calls& calls = *new Calls;

}  // namespace

std::recursive_mutex& Mutex() { return calls.mutex; }
int Setting(const std::string& name) { return calls.settings[name]; }
void Count(const std::string& name) { ++calls.counts[name]; }

CUresult Admit(const char* function, Needs needs) {
  Count(function);
  if (const int failure = calls.failures[function]) return static_cast<CUresult>(failure);
  if (needs >= kInit && !calls.initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (needs >= kContext && !CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  if (needs >= kNoCapture && CaptureForbidsUnsafeCalls()) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return CUDA_SUCCESS;
}

void Log(const Work& work, bool in_graph) {
  const std::string line = work.kind + "\t" + work.detail + "\t" + std::to_string(work.bytes) +
                           "\t" + (in_graph ? "graph" : "stream") + "\n";
  calls.log += line;
  if (Setting("trace")) std::fprintf(stderr, "stand-in GPU: %s", line.c_str());
}

void CannotRun(const std::string& what) {
  std::fprintf(stderr, "stand-in GPU: cannot run %s\n", what.c_str());
  _exit(70);
}

extern "C" {

CUresult cuInit(unsigned) {
  ENTER(kNothing);
  return Give(&calls.initialised, true);
}

CUresult cuDriverGetVersion(int* version) {
  ENTER(kNothing);
  return Give(version, Setting("version"));
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return Give(name, "CUDA_ERROR_OUT_OF_MEMORY");
  if (error == CUDA_ERROR_NO_DEVICE) return Give(name, "CUDA_ERROR_NO_DEVICE");
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char** text) { return Give(text, "stand-in"); }

// The entry points that the stand-in lacks end here: see build.py.
[[noreturn]] void StandInLacks(const char* function) { CannotRun(function); }

void StandInSet(const char* name, int value) {
  const std::lock_guard lock(Mutex());
  calls.settings[name] = value;
}

void StandInFail(const char* function, int error) {
  const std::lock_guard lock(Mutex());
  calls.failures[function] = error;
}

int StandInCalls(const char* function) {
  const std::lock_guard lock(Mutex());
  return calls.counts[function];
}

const char* StandInTakeLog() {
  const std::lock_guard lock(Mutex());
  calls.taken = std::exchange(calls.log, "");
  return calls.taken.c_str();
}

}  // extern "C"
}  // namespace stand_in
