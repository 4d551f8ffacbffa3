// The kernels, loaded once into each context that needs them.
#pragma once

#include "cuda/batch.h"
#include "cuda/driver.h"

namespace probe::cuda {

struct Module {
  CUfunction scan;
  CUfunction largest, round;
  CUfunction keep;
  CUfunction gather;
  unsigned resident_blocks;  // of `scan`, on the whole GPU
};

// `context` must be current. Safe on any thread, and while a stream is being captured.
Module ModuleIn(CUcontext context);

// Queues what a scaled format adds to the records of `count` inputs, which must be zero. Their
// plain scan must follow. `orders` says all but which tensors.
void LaunchRounding(const Module& module, CUstream stream, const RoundBatch& orders,
                    const Input* inputs, int count);

template <class Argument>
void Launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream,
            Argument argument) {
  void* arguments[] = {&argument};
  PROBE_CU(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr);
}

}  // namespace probe::cuda
