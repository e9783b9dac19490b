// Multicast objects. Only cuGetProcAddress gives these calls out.
#pragma once

#include "memory.h"

constexpr int kMulticastAttribute = 132, kMulticastClique = 1;

struct MulticastProp {
  uint32_t devices, padding;
  uint64_t bytes, handleTypes, flags;
};

inline void checkMulticastProp(const MulticastProp* prop, int gpu) {
  REQUIRE(prop->devices >= 2 && prop->devices <= unsigned(gpuCount()) &&
          validHandleTypes(prop->handleTypes, gpu) && prop->flags == 0);
}

inline Physical& multicastObject(MemoryHandle* handle) {
  REQUIRE(live.count(handle) == 1 && (*handle)->team != nullptr);
  return **handle;
}

HIDDEN_API cuMulticastGetGranularity(size_t* bytes, const MulticastProp* prop, int option) {
  UnsafeCall call;
  checkMulticastProp(prop, call.gpu);
  MAY_FAIL(call.gpu);
  return *bytes = option == 0 ? bindAlignment() : 512 << 20, kOk;
}

HIDDEN_API cuMulticastCreate(MemoryHandle** handle, const MulticastProp* prop) {
  UnsafeCall call;
  checkMulticastProp(prop, call.gpu);
  REQUIRE(has(call.gpu, kMulticastAttribute) && prop->bytes > 0 && prop->bytes % bindAlignment() == 0);
  MAY_FAIL(call.gpu);
  *handle = track(
      new MemoryHandle(std::make_shared<Physical>(Team{prop->devices, int(prop->handleTypes)}, prop->bytes)));
  (**handle)->handleTypes = prop->handleTypes;
  (**handle)->gpu = call.gpu;
  return kOk;
}

HIDDEN_API cuMulticastAddDevice(MemoryHandle* handle, int gpu) {
  UnsafeCall call;
  REQUIRE(has(gpu, kMulticastAttribute));
  MAY_FAIL(gpu);
  return multicastObject(handle).team->join(gpu, kMulticastClique), kOk;
}

HIDDEN_API cuMulticastBindMem(MemoryHandle* handle, size_t offset, MemoryHandle* memory, size_t memoryOffset,
                              size_t bytes, uint64_t flags) {
  UnsafeCall call;
  Physical& object = multicastObject(handle);
  REQUIRE(live.count(memory) == 1 && memoryOffset == 0 && flags == 0 && offset + bytes <= object.bytes);
  MAY_FAIL((*memory)->gpu);
  if (object.team->refused()) return kOutOfMemory;
  return object.team->bind((*memory)->gpu, offset, **memory, bytes), kOk;
}

HIDDEN_API cuMulticastUnbind(MemoryHandle* handle, int gpu, size_t offset, size_t bytes) {
  UnsafeCall call;
  multicastObject(handle).team->unbind(gpu, offset, bytes);
  return injected(__func__, gpu);
}
