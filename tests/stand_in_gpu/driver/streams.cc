// Streams and events. Work runs as late as it may: when something waits for it, or asks after it.
#include "state.h"
#include "threads.h"

// A point in a stream's work.
struct CUevent_st {
  CUstream stream = nullptr;
  uint64_t position = 0;
};

namespace stand_in {
namespace {

// A driver's queue is bounded too, so the host cannot run ahead for ever.
constexpr size_t kMostPending = 1024;

CUevent_st EndOf(CUstream stream) { return {stream, stream->started + stream->pending.size()}; }

void RunUntil(CUevent_st point) {
  const emulator::DefaultFloatingPoint as_on_a_gpu;
  while (point.stream && point.stream->started < point.position) {
    const auto run = std::move(point.stream->pending.front());
    point.stream->pending.pop_front();
    ++point.stream->started;
    run();
  }
}

}  // namespace

CUstream Resolve(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return stream;
  return CurrentContext() ? CurrentContext()->streams[0] : nullptr;
}

CUresult Enqueue(CUstream handle, const Work& work, bool in_graph) {
  const CUstream stream = Resolve(handle);
  if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream->capture) {
    Capture(stream->capture, work);
    return CUDA_SUCCESS;
  }
  Log(work, in_graph);
  stream->pending.push_back(work.run);
  if (stream->pending.size() > kMostPending) RunUntil({stream, stream->started + 1});
  return CUDA_SUCCESS;
}

void Finish(CUstream stream) { RunUntil(EndOf(stream)); }

extern "C" {

CUstream StandInNewStream(int device) {
  const std::lock_guard lock(Mutex());
  return ContextOf(device)->streams.emplace_back(new CUstream_st{ContextOf(device)});
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER(kContext);
  return Give(stream, StandInNewStream(CurrentContext()->device));
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

// Its work is still done, when the context is next waited for.
ACCEPT(cuStreamDestroy, CUstream)

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(kInit);
  return Resolve(stream) ? Give(context, Resolve(stream)->context) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER(kInit);
  if (!Resolve(stream)) return CUDA_ERROR_INVALID_CONTEXT;
  if (Resolve(stream)->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  Finish(Resolve(stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(kInit);
  Log({"wait", "stream"});
  return cuStreamQuery(stream);
}

CUresult cuCtxSynchronize() {
  ENTER(kNoCapture);
  Log({"wait", "context"});
  for (const CUstream stream : CurrentContext()->streams) Finish(stream);
  return CUDA_SUCCESS;
}

// Nothing need ever wait for the function, so it cannot be put off. It may take locks of its own.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  if (const CUresult refusal = cuStreamQuery(stream)) return refusal;
  function(argument);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  ENTER(kContext);
  return Give(event, new CUevent_st);
}

CUresult cuEventDestroy(CUevent event) {
  ENTER(kInit);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER(kContext);
  return Give(event, EndOf(Resolve(stream)));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER(kContext);
  Resolve(stream)->pending.push_back([point = *event] { RunUntil(point); });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER(kInit);
  RunUntil(*event);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER(kInit);
  Log({"wait", "event"});
  return cuEventQuery(event);
}

// TensorFlow times matrix products, to choose between ways that are all the same here.
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) { return Give(milliseconds, 1); }

}  // extern "C"
}  // namespace stand_in
