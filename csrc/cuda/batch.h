// The scan kernel's argument: a list of tensors cut into tiles. Shared by the host and the device.
#pragma once

#include "core/record.h"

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
constexpr int kMaxTensorsPerBatch = 240;

// Passed by value, so that a launch needs no copy to the device and can be captured in a graph.
struct Batch {
  Limits limits;
  const int64_t* enabled;
  int64_t* records;
  int tensor_count;
  uint32_t tile_count;
  TiledTensor tensors[kMaxTensorsPerBatch + 1];  // the entry after the last marks the end
};
static_assert(sizeof(Batch) <= 4096, "every driver takes 4 KiB of kernel arguments");

}  // namespace probe::cuda
