#include "threads.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

// Switches fibers: saves the callee-saved registers and the stack pointer, and resumes from the stack `next`.
// swapcontext would make a system call each time.
extern "C" void SwitchStacks(void** saved, void* next);
asm(R"(
  .pushsection .text
  .hidden SwitchStacks
  .globl SwitchStacks
SwitchStacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
// The size of a fiber's stack. A multiple of 4 KiB would put the tops of all stacks into one cache set.
constexpr std::size_t kStackBytes = (128 << 10) + 320;

constexpr int kCopyBytes = 16;

// An asynchronous copy that has not arrived.
struct Copy {
  void* target;
  std::array<std::byte, kCopyBytes> bytes;
  int group;
};

// One emulated CUDA thread.
struct Fiber {
  enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

  void* stack = nullptr;
  State state = State::kDone;
  void (*resolve)(void* const*) = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int groups = 0;  // Of copies, committed so far.
};

std::array<Fiber, kMostThreads> fibers;
void* scheduler_stack;
const Function* running;
const void* running_args;
std::uint64_t blocks_so_far;
std::minstd_rand shuffler;

void Yield(Fiber::State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  SwitchStacks(&fiber.stack, scheduler_stack);
}

// A fiber's entry point. The fiber is reused for the same thread index in every block.
void FiberMain() {
  for (;;) {
    running->body(running_args);
    if (!fibers[threadIdx.x].copies.empty()) Fault("a thread has ended with a copy on its way");
    Yield(Fiber::State::kDone);
  }
}

void CreateFibers() {
  auto* stacks = static_cast<std::byte*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  for (Fiber& fiber : fibers) {
    // The initial frame: six registers, the entry point, and the slot of a return address, which aligns the
    // stack as a call would.
    auto* top = reinterpret_cast<void**>(stacks += kStackBytes);
    top[-2] = reinterpret_cast<void*>(&FiberMain);
    fiber.stack = top - 8;
  }
}

// Runs a warp until each of its lanes is done or waits at a block barrier.
void RunWarp(unsigned warp) {
  Fiber* const lanes = &fibers[warp * kLanes];
  for (;;) {
    // An odd stride visits every lane.
    const unsigned order = shuffler();
    for (unsigned i = 0; i < kLanes; ++i) {
      const unsigned lane = (order + i * (order >> 5 | 1)) % kLanes;
      if (lanes[lane].state != Fiber::State::kReady) continue;
      threadIdx = {warp * kLanes + lane, 0, 0};
      SwitchStacks(&scheduler_stack, lanes[lane].stack);
    }
    const auto is_waiting = [](const Fiber& lane) { return lane.state == Fiber::State::kAtWarpBarrier; };
    if (std::none_of(lanes, lanes + kLanes, is_waiting)) return;
    void* operands[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      if (!is_waiting(lanes[i]) || lanes[i].resolve != lanes->resolve) Fault("a warp's lanes have diverged");
      operands[i] = lanes[i].operands;
      lanes[i].state = Fiber::State::kReady;
    }
    lanes->resolve(operands);
  }
}

void RunBlock(std::vector<unsigned>& warps) {
  ++blocks_so_far;
  const auto end = fibers.begin() + blockDim.x;
  for (std::ptrdiff_t done = 0; done != blockDim.x;) {
    if (done != 0) Fault("some of a block's threads wait at a barrier that the others have left");
    std::for_each(fibers.begin(), end, [](Fiber& fiber) { fiber.state = Fiber::State::kReady; });
    std::shuffle(warps.begin(), warps.end(), shuffler);
    for (const unsigned warp : warps) RunWarp(warp);
    done = std::count_if(fibers.begin(), end,
                         [](const Fiber& fiber) { return fiber.state == Fiber::State::kDone; });
  }
}

std::vector<unsigned> Shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

}  // namespace

void Fault(const char* what) {
  std::fprintf(stderr, "emulator fault: %s (the last kernel was %s)\n", what,
               running != nullptr ? running->name : "none");
  std::_Exit(EXIT_FAILURE);
}

void Run(const Function& function, Index grid, const void* args) {
  if (fibers[0].stack == nullptr) CreateFibers();
  running = &function;
  running_args = args;
  gridDim = grid;
  blockDim = {static_cast<unsigned>(function.threads)};
  std::vector<unsigned> warps = Shuffled(blockDim.x / kLanes);
  for (const unsigned block : Shuffled(grid.x * grid.y * grid.z)) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    RunBlock(warps);
  }
}

void SyncBlock() { Yield(Fiber::State::kAtBlockBarrier); }

void SyncWarp(void (*resolve)(void* const*), void* operands) {
  fibers[threadIdx.x].resolve = resolve;
  fibers[threadIdx.x].operands = operands;
  Yield(Fiber::State::kAtWarpBarrier);
}

// The fragments are laid out as in the PTX manual. Sums are truncated, as on the tensor cores.
void MultiplyFragments(void* const* lanes) {
  const auto half = [](std::uint32_t pair, int i) { return std::bit_cast<float>(pair >> (16 * i) << 16); };
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<const MmaOperands*>(lanes[lane]);
    const int group = lane / 4;
    const int k = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) a[group + (i / 2 % 2) * 8][k + i % 2 + i / 4 * 8] = half(own.a[i / 2], i % 2);
    for (int i = 0; i < 4; ++i) b[k + i % 2 + i / 2 * 8][group] = half(own.b[i / 2], i % 2);
  }
  for (int row = 0; row < 16; ++row) {
    double sums[8] = {};
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) sums[col] += double{a[row][k]} * b[k][col];
    }
    for (int col = 0; col < 8; ++col) {
      float& sum = *static_cast<MmaOperands*>(lanes[row % 8 * 4 + col / 2])->c[row / 8 * 2 + col % 2];
      constexpr std::uint64_t kFloatBits = ~std::uint64_t{0} << 29;
      sum = static_cast<float>(
          std::bit_cast<double>(std::bit_cast<std::uint64_t>(sums[col] + sum) & kFloatBits));
    }
  }
}

void LoadMatrices(void* const* lanes) {
  const auto of = [&](int lane) { return static_cast<MatrixRow*>(lanes[lane]); };
  const auto at = [&](int matrix, int row, int col) -> std::uint32_t {
    return static_cast<const std::uint16_t*>(of(8 * matrix + row)->address)[col];
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    if (reinterpret_cast<std::uintptr_t>(of(lane)->address) % 16 != 0) Fault("a matrix's row is misaligned");
    const int row = lane / 4;
    const int col = lane % 4 * 2;
    for (int m = 0; m < 4; ++m) {
      of(lane)->words[m] = of(lane)->is_transposed ? at(m, col, row) | at(m, col + 1, row) << 16
                                                   : at(m, row, col) | at(m, row, col + 1) << 16;
    }
  }
}

void StartCopy(void* target, const void* source) {
  if ((reinterpret_cast<std::uintptr_t>(target) | reinterpret_cast<std::uintptr_t>(source)) % kCopyBytes != 0)
    Fault("an asynchronous copy is misaligned");
  if (source == nullptr) Fault("an asynchronous copy has a bad source");
  Fiber& fiber = fibers[threadIdx.x];
  std::memcpy(fiber.copies.emplace_back(Copy{target, {}, fiber.groups}).bytes.data(), source, kCopyBytes);
  std::fill_n(static_cast<std::byte*>(target), kCopyBytes, kPoison);
}

void CommitCopies() { ++fibers[threadIdx.x].groups; }

void WaitForCopies(int pending_groups) {
  Fiber& fiber = fibers[threadIdx.x];
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    const bool has_arrived = copy.group < fiber.groups - pending_groups;
    if (has_arrived) std::memcpy(copy.target, copy.bytes.data(), kCopyBytes);
    return has_arrived;
  });
}

void RequireLargeShared(std::size_t bytes) {
  if (bytes > static_cast<std::size_t>(running->shared_bytes)) Fault("dynamic shared memory is too small");
}

void* SharedObject::ForThisBlock() {
  if (block_ != blocks_so_far) std::ranges::fill(bytes_, kPoison);
  block_ = blocks_so_far;
  return bytes_.data();
}

}  // namespace emulator
