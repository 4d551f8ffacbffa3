// Runs TensorFlow's and XLA's kernels, from what ptx/ makes of their PTX.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "../ptx/thread.h"
#include "state.h"

namespace stand_in {
namespace {

using ptx::State;

// Most kernels run so briefly that optimising them would take longer. This many threads repay it.
constexpr uint64_t kBusyThreads = 200'000;

void* Translation(CUfunction function, const std::string& level) {
  const char *folder = std::getenv("STAND_IN_KERNELS"), *tool = std::getenv("STAND_IN_TRANSLATE");
  if (!folder || !tool) CannotRun(function->name + " outside python -m tests.stand_in_gpu");
  const std::string image = ImageAt(function->module.image);
  const size_t key = std::hash<std::string>()(image + function->name);
  const std::string path = std::string(folder) + "/" + std::to_string(key) + level + ".so";
  if (access(path.c_str(), F_OK)) {
    const std::string arguments = " '" + function->name + "' '" + path + "' " + level;
    FILE* input = popen((tool + arguments).c_str(), "w");
    std::fwrite(image.data(), 1, image.size(), input);
    pclose(input);
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) CannotRun("the kernel " + function->name);
  return dlsym(library, "kernel");
}

// Lets the lanes go on whose partners have all come to an exchange, or ended. Says if any did.
bool Exchange(ptx::Thread* lanes, unsigned count) {
  uint32_t absent = 0, given[32] = {};
  for (unsigned i = 0; i < count; ++i) {
    absent |= uint32_t{lanes[i].state == State::kAtBarrier} << i;
    if (lanes[i].state == State::kAtExchange) given[i] = lanes[i].given;
  }
  bool any = false;
  for (ptx::Thread* lane = lanes; lane < lanes + count; ++lane) {
    if (lane->state != State::kAtExchange || (lane->members & absent)) continue;
    std::copy_n(given, 32, lane->taken);
    lane->state = State::kReady;
    any = true;
  }
  return any;
}

void RunThreads(const ptx::Kernel& kernel, std::vector<ptx::Thread>& threads) {
  for (bool at_barrier = true; at_barrier;) {
    for (unsigned first = 0; first < threads.size(); first += 32) {
      const unsigned count = std::min<unsigned>(32, threads.size() - first);
      do {
        for (unsigned i = first; i < first + count; ++i) {
          if (threads[i].state == State::kReady) kernel.run(threads[i]);
        }
      } while (Exchange(&threads[first], count));
    }
    at_barrier = false;
    for (ptx::Thread& thread : threads) {
      if (thread.state == State::kAtExchange) CannotRun("a kernel whose threads deadlock");
      if (thread.state != State::kAtBarrier) continue;
      thread.state = State::kReady;
      at_barrier = true;
    }
  }
}

void RunBlocks(const ptx::Kernel& kernel, dim3 grid, dim3 block, const char* const* arguments) {
  // PTX keeps addresses of shared memory in 32 bits.
  static char* shared = static_cast<char*>(mmap(nullptr, ptx::kSharedBytes, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0));
  static auto& registers = *new std::vector<char>;
  std::vector<ptx::Thread> threads(block.x * block.y * block.z);
  registers.resize(std::max(registers.size(), threads.size() * kernel.register_bytes));
  for (unsigned b = 0; b < grid.x * grid.y * grid.z; ++b) {
    for (unsigned t = 0; t < threads.size(); ++t) {
      threads[t] = {{grid.x, grid.y, grid.z},
                    {block.x, block.y, block.z},
                    {b % grid.x, b / grid.x % grid.y, b / grid.x / grid.y},
                    {t % block.x, t / block.x % block.y, t / block.x / block.y},
                    t % 32,
                    arguments,
                    shared,
                    registers.data() + t * kernel.register_bytes};
    }
    RunThreads(kernel, threads);
  }
}

}  // namespace

std::function<void()> BindPtx(CUfunction function, dim3 grid, dim3 block, void** arguments) {
  const bool was_busy = function->threads >= kBusyThreads;
  function->threads += uint64_t{grid.x} * grid.y * grid.z * block.x * block.y * block.z;
  const bool is_busy = function->threads >= kBusyThreads;
  if (!function->translation || is_busy != was_busy) {
    function->translation = Translation(function, is_busy ? "-O1" : "-O0");
  }
  const auto* kernel = static_cast<const ptx::Kernel*>(function->translation);
  std::vector<std::string> copies;
  for (const uint32_t* bytes = kernel->argument_bytes; *bytes; ++bytes) {
    copies.emplace_back(static_cast<const char*>(*arguments++), *bytes);
  }
  return [=] {
    std::vector<const char*> pointers;
    for (const std::string& copy : copies) pointers.push_back(copy.data());
    RunBlocks(*kernel, grid, block, pointers.data());
  };
}

}  // namespace stand_in
