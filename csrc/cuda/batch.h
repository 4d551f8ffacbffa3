// The scan kernel's argument: a list of tensors cut into tiles. Shared by the host and the device.
#pragma once

#include "core/kept.h"
#include "core/scaled.h"

namespace probe::cuda {

constexpr int kWarpSize = 32;
constexpr int kThreads = 512;
constexpr int kVectorBytes = 16;
constexpr int kLoadsPerThread = 4;
constexpr int kTileVectors = kThreads * kLoadsPerThread;
constexpr int kTileBytes = kTileVectors * kVectorBytes;

// Tiles are numbered through the whole batch. A tensor's run up to the next one's `first_tile`.
struct TiledTensor {
  const char* data;
  uint32_t first_tile;
  uint16_t unused_bytes;  // of its last tile
  uint16_t dtype;
};
static_assert(kTileBytes - 1 <= 0xffff, "unused_bytes holds any part of a tile");

constexpr uint32_t kMaxTilesPerBatch = 0xffffffff;
constexpr int kMaxTensorsPerBatch = 241;  // as many as fit

// A ring as its kernels see it, in device memory. What may change is here and not in a launch's
// arguments, because a CUDA graph replays those as they were.
struct RingState {
  Limits limits;
  int64_t every;     // 0 while it is closed, when no pointer here may be followed
  int64_t* scratch;  // a batch's records, zero between launches
  int64_t* steps;    // of each run
  // In host memory. The rows before `published` are whole.
  volatile int64_t* published;
  int64_t *tags, *rows;
  int64_t capacity;  // a power of two
  int64_t written;
  unsigned long long finished_blocks;  // see Vote in append_block.cuh
};

// As ring::Call says, for one batch. With no `ring`, the records go to its `records`, if any.
struct Append {
  RingState* ring;
  const double* padding;
  Input loss, loss_scale;
  int first_tag, run;
  bool ends_step, follows_end;
};

// Passed by value, so that a launch needs no copy to the device and can be captured in a graph.
struct Batch {
  Limits limits;
  const int64_t* enabled;
  int64_t* records;
  Append append;
  double* peaks;  // if wanted, the tensors are read even where the ring skips them
  bool follows;   // another batch, whose peaks it keeps
  int tensor_count;
  uint32_t tile_count;
  TiledTensor tensors[kMaxTensorsPerBatch + 1];  // the entry after the last marks the end
};
static_assert(sizeof(Batch) <= 4096, "every driver takes 4 KiB of kernel arguments");

// The argument of the kernel that fills a batch's part of the kept values (core/kept.h).
struct KeepBatch {
  const RingState* ring;
  float* kept;
  Keeping what;
  int run;
  bool follows_end;
  int tensor_count;
  TiledTensor tensors[kMaxTensorsPerBatch + 1];
};
static_assert(sizeof(KeepBatch) <= sizeof(Batch) && kKeptBlockValues * sizeof(float) == kTileBytes);

// The argument of the kernels that round to a scaled format (core/scaled.h). Here a tile is one of
// the format's blocks for each thread.
constexpr int kRoundThreads = 256;
constexpr int kMaxTensorsPerRound = 121;

// The largest value is found in the largest blocks, whatever the rows.
PROBE_INLINE Scaling ForFindingLargest() {
  return {ScaleRule::kTensorLargest, kLargestBlock, {}, {}};
}

struct RoundBatch {
  Scaling scaling;
  const RingState* ring;  // whose scratch records are added to, in place of `records`
  int64_t* records;
  const int64_t* enabled;
  int first_record, run;
  bool follows_end;
  int tensor_count;
  uint32_t tile_count;
  struct {
    Input input;
    uint32_t first_tile;
  } tensors[kMaxTensorsPerRound + 1];
};
static_assert(sizeof(RoundBatch) <= 4096);

}  // namespace probe::cuda
