// The ring of a step that runs on a GPU. Needs no CUDA header.
#pragma once

#include <memory>

#include "ring/ring.h"

namespace probe::cuda {

// It belongs to the GPU that it is started on, or else to that of its first call.
std::shared_ptr<ring::Ring> NewRing();

}  // namespace probe::cuda
