// The ring of a step that runs on the CPU. It takes only as much memory as is unread.
#pragma once

#include <memory>

#include "ring/ring.h"

namespace probe::ring {

std::shared_ptr<Ring> NewHostRing();

}  // namespace probe::ring
