// Stacks, and switching between them. swapcontext would cost a system call per switch.
#pragma once

#include <cstddef>

namespace weft::cpu {

// Saves the caller's registers and stack pointer in *from, and resumes the context `to`.
extern "C" void weft_fiber_switch(void** from, void* to);

class Stack {
 public:
  Stack();
  ~Stack();
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  bool allocated() const { return base_ != nullptr; }

  // Returns a context that, when switched to, calls start(argument). start must not return.
  void* prepare(void (*start)(void*), void* argument);

 private:
  char* base_;
};

}  // namespace weft::cpu
