// Stacks, and switching between them. swapcontext would cost a system call per switch.
#pragma once

#include <cstddef>

namespace weft::cpu {

// Saves the caller's registers and stack pointer in *from, and resumes the context `to`.
extern "C" void weft_fiber_switch(void** from, void* to);

class Stack {
 public:
  Stack() = default;
  ~Stack();
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  // A guard splits the mapping, and Linux gives a process too few mappings for a whole machine's warps.
  bool allocate(bool guarded);

  // Returns a context that, when switched to, calls start(argument). start must not return.
  void* prepare(void (*start)(void*), void* argument);

 private:
  char* base_ = nullptr;
  bool guarded_ = false;
};

}  // namespace weft::cpu
