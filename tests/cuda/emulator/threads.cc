#include "threads.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

// The linker's bounds of the section that holds every __shared__ variable.
extern "C" char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {
namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { kReady, kAtExchange, kAtBarrier, kDone };

struct Fiber {
  void* resume_point[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  State state;
  uint64_t given, taken;
  unsigned source;
};

Fiber scheduler, fibers[kMaxThreads];
const std::function<void()>* running_kernel;

// The built-in jumps make no system call, which makes them far quicker than swapcontext.
// noipa, or their callers would expect registers to survive them.
[[noreturn, gnu::noipa, gnu::no_sanitize_address]] void Jump(Fiber& to) {
  __builtin_longjmp(to.resume_point, 1);
}

void AnnounceDeparture([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
}

void AnnounceArrival([[maybe_unused]] Fiber& from) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &from.stack, &from.stack_bytes);
#endif
}

[[gnu::noipa, gnu::no_sanitize_address]] void Switch(Fiber& from, Fiber& to) {
  AnnounceDeparture(to);
  if (!__builtin_setjmp(from.resume_point)) Jump(to);
  AnnounceArrival(to);
}

void Pause(State state) {
  fibers[threadIdx.x].state = state;
  Switch(fibers[threadIdx.x], scheduler);
}

// A fiber is started once, and runs its thread of every later block.
void FiberMain() {
  AnnounceArrival(scheduler);
  for (;;) {
    Pause(State::kDone);
    (*running_kernel)();
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void Start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  fiber.stack = context.uc_stack.ss_sp = std::malloc(kStackBytes);
  fiber.stack_bytes = context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, FiberMain, 0);
  AnnounceDeparture(fiber);
  if (!__builtin_setjmp(scheduler.resume_point)) setcontext(&context);
  AnnounceArrival(fiber);
}

void Require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s, in block %u\n", complaint, blockIdx.x);
  std::abort();
}

unsigned CountIn(State state, const Fiber* first, unsigned count) {
  return std::count_if(first, first + count, [=](const Fiber& f) { return f.state == state; });
}

// Until each lane is at a barrier or done.
void RunWarp(unsigned warp, bool backwards) {
  Fiber* lanes = fibers + warp * kLanes;
  for (;;) {
    for (unsigned i = 0; i < kLanes; ++i) {
      threadIdx.x = warp * kLanes + (backwards ? kLanes - 1 - i : i);
      Switch(scheduler, fibers[threadIdx.x]);
    }
    const unsigned exchanging = CountIn(State::kAtExchange, lanes, kLanes);
    if (exchanging == 0) return;
    Require(exchanging == kLanes, "only part of a warp reached a shuffle");
    for (unsigned i = 0; i < kLanes; ++i) lanes[i].taken = lanes[lanes[i].source].given;
  }
}

void RunBlock(unsigned threads, Order order, std::mt19937& random) {
  // Shared memory starts with whatever was left in it.
  std::memset(__start_emulated_shared, 0xa5, __stop_emulated_shared - __start_emulated_shared);
  std::vector<unsigned> warps(threads / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  if (order == Order::kLastWarpFirst) std::reverse(warps.begin(), warps.end());
  for (;;) {
    if (order == Order::kShuffled) std::shuffle(warps.begin(), warps.end(), random);
    for (unsigned warp : warps) RunWarp(warp, order == Order::kLastWarpFirst);
    const unsigned done = CountIn(State::kDone, fibers, threads);
    if (done == threads) return;
    Require(done == 0, "only part of a block reached a barrier");
  }
}

}  // namespace

void RunGrid(unsigned blocks, unsigned threads, Order order, const std::function<void()>& kernel) {
  Require(threads % kLanes == 0 && threads <= kMaxThreads, "blocks must be whole warps");
  const DefaultFloatingPoint as_on_a_gpu;
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (!fibers[threadIdx.x].stack) Start(fibers[threadIdx.x]);
  }
  std::mt19937 random(blocks);
  running_kernel = &kernel;
  gridDim.x = blocks;
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = order == Order::kLastWarpFirst ? blocks - 1 - i : i;
    RunBlock(threads, order, random);
    if (const auto action = std::exchange(after_next_block, nullptr)) action();
  }
}

void WaitForBlock() { Pause(State::kAtBarrier); }

uint64_t ExchangeInWarp(uint64_t value, unsigned source) {
  Fiber& self = fibers[threadIdx.x];
  self.given = value;
  self.source = source % kLanes;
  Pause(State::kAtExchange);
  return self.taken;
}

}  // namespace emulator
