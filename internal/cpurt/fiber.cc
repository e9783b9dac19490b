#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <vector>

extern "C" void weft_fiber_start();

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl weft_fiber_switch, weft_fiber_start
  .hidden weft_fiber_switch, weft_fiber_start
  .type weft_fiber_switch, @function
  .type weft_fiber_start, @function
weft_fiber_switch:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
weft_fiber_start:
  movq %r14, %rdi
  call *%r15
  ud2
  .popsection
)");
// Where the saved frame holds the start function, its argument and the return address.
constexpr int kFrameWords = 7, kStartWord = 0, kArgumentWord = 1, kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl weft_fiber_switch, weft_fiber_start
  .hidden weft_fiber_switch, weft_fiber_start
  .type weft_fiber_switch, %function
  .type weft_fiber_start, %function
  .p2align 2
weft_fiber_switch:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
weft_fiber_start:
  mov x0, x20
  blr x19
  brk #0
  .popsection
)");
constexpr int kFrameWords = 20, kStartWord = 0, kArgumentWord = 1, kReturnWord = 11;
#else
#error "the cpu transport runs on amd64 and arm64"
#endif

namespace weft::cpu {
namespace {

constexpr size_t kStackBytes = 512 << 10;
// Wider than any kernel's frame, so that an overflow cannot step over it.
constexpr size_t kGuardBytes = 128 << 10;
constexpr size_t kMaxSpareStacks = 4096;

struct Spares {
  std::mutex lock;
  std::vector<char*> stacks;
};

// Never destroyed: grids may still be running when the process exits.
Spares& spares() {
  static Spares* const spares = new Spares;
  return *spares;
}

char* takeStack(bool guarded) {
  if (guarded) {
    const std::lock_guard<std::mutex> held(spares().lock);
    if (!spares().stacks.empty()) {
      char* const stack = spares().stacks.back();
      spares().stacks.pop_back();
      return stack;
    }
  }
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* const stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (stack == MAP_FAILED) return nullptr;
  if (!guarded) {  // Neighbours merge into one mapping, of which little is used.
    madvise(stack, kStackBytes, MADV_NOHUGEPAGE);
  } else if (mprotect(stack, kGuardBytes, PROT_NONE) != 0) {
    munmap(stack, kStackBytes);
    return nullptr;
  }
  return static_cast<char*>(stack);
}

}  // namespace

bool Stack::allocate(bool guarded) {
  guarded_ = guarded;
  return (base_ = takeStack(guarded)) != nullptr;
}

Stack::~Stack() {
  if (!base_) return;
  const std::lock_guard<std::mutex> held(spares().lock);
  if (guarded_ && spares().stacks.size() < kMaxSpareStacks) {
    spares().stacks.push_back(base_);
  } else {
    munmap(base_, kStackBytes);
  }
}

void* Stack::prepare(void (*start)(void*), void* argument) {
  void** const frame = reinterpret_cast<void**>(base_ + kStackBytes) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kStartWord] = reinterpret_cast<void*>(start);
  frame[kArgumentWord] = argument;
  frame[kReturnWord] = reinterpret_cast<void*>(weft_fiber_start);
  return frame;
}

}  // namespace weft::cpu
