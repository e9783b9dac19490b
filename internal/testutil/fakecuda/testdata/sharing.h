// Export and import of memory, multicast objects and endpoints. The ranks of a test share this process, so a
// handle is a name for an object here.
#pragma once

#include <sys/stat.h>

#include "endpoints.h"

struct FabricHandle {
  uint64_t kind, serial;
  char zeros[48];
};

constexpr uint64_t kMemoryKind = 0x6d656d, kEndpointKind = 0x656e64;

// A real descriptor keeps its memory alive, and a fabric handle does not. Here neither does.
inline std::map<ino_t, std::weak_ptr<Physical>> memoryByInode;
inline std::vector<std::weak_ptr<Physical>> memoryBySerial;

struct ExportedEndpoint {
  std::weak_ptr<Team> team;
  bool multicast, counted;
  uint64_t bytes;
  int gpu;
};

inline std::vector<ExportedEndpoint> endpointBySerial;

API cuMemGetAllocationPropertiesFromHandle(AllocationProp* prop, MemoryHandle* handle) {
  UnsafeCall call;
  REQUIRE(live.count(handle) == 1);
  MAY_FAIL(call.gpu);
  return *prop = {1, (*handle)->handleTypes, {1, (*handle)->gpu}, nullptr, 0}, kOk;
}

API cuMemExportToShareableHandle(void* out, MemoryHandle* handle, int type, uint64_t flags) {
  UnsafeCall call;
  REQUIRE(live.count(handle) == 1 && flags == 0 && (type == kDescriptorHandle || type == kFabricHandle));
  if (((*handle)->handleTypes & type) == 0) return kInvalidValue;
  MAY_FAIL(call.gpu);
  (*handle)->outliveContext();
  if (type == kFabricHandle) {
    const FabricHandle name{kMemoryKind, memoryBySerial.size(), {}};
    memoryBySerial.push_back(*handle);
    return memcpy(out, &name, sizeof name), kOk;
  }
  const int descriptor = memfd_create("pretend-export", 0);
  struct stat status;
  REQUIRE(fstat(descriptor, &status) == 0);
  memoryByInode[status.st_ino] = *handle;
  return *static_cast<int*>(out) = descriptor, kOk;
}

API cuMemImportFromShareableHandle(MemoryHandle** handle, void* from, int type) {
  UnsafeCall call;
  REQUIRE(type == kDescriptorHandle || type == kFabricHandle);
  MAY_FAIL(call.gpu);
  MemoryHandle memory;
  if (type == kFabricHandle) {
    if (!hasChannel(call.gpu)) return kNotPermitted;
    FabricHandle name;
    memcpy(&name, from, sizeof name);
    if (name.kind == kMemoryKind && name.serial < memoryBySerial.size())
      memory = memoryBySerial[name.serial].lock();
    if (memory && domainOf(memory->gpu) != domainOf(call.gpu)) return kInvalidValue;
  } else {
    struct stat status;
    REQUIRE(reinterpret_cast<uintptr_t>(from) < 1 << 20 &&
            fstat(reinterpret_cast<uintptr_t>(from), &status) == 0);
    memory = memoryByInode[status.st_ino].lock();
  }
  if (!memory) return kInvalidValue;
  if (setting("FAKE_CUDA_CONFINED", 0) && memory->gpu != call.gpu) return kInvalidDevice;
  return *handle = track(new MemoryHandle(memory)), kOk;
}

HIDDEN_API cuLogicalEndpointExport(void* out, uint32_t id, uint32_t type) {
  UnsafeCall call;
  const Endpoint& endpoint = endpointOf(id);
  REQUIRE(type == 1 && endpoint.team->handleTypes == kFabricHandle && !endpoint.imported);
  MAY_FAIL(call.gpu);
  const FabricHandle name{kEndpointKind, endpointBySerial.size(), {}};
  endpointBySerial.push_back({endpoint.team, endpoint.multicast, endpoint.counted, endpoint.bytes, call.gpu});
  return memcpy(out, &name, sizeof name), kOk;
}

HIDDEN_API cuLogicalEndpointImport(uint32_t id, const void* from, uint32_t type) {
  UnsafeCall call;
  REQUIRE(type == 1 && vacant(id));
  MAY_FAIL(call.gpu);
  if (!hasChannel(call.gpu)) return kNotPermitted;
  FabricHandle name;
  memcpy(&name, from, sizeof name);
  if (name.kind != kEndpointKind || name.serial >= endpointBySerial.size()) return kInvalidValue;
  const ExportedEndpoint& exported = endpointBySerial[name.serial];
  Endpoint alias{exported.multicast, exported.counted, exported.bytes, exported.team.lock(), true};
  if (!alias.team || domainOf(exported.gpu) != domainOf(call.gpu)) return kInvalidValue;
  return endpoints.emplace(id, alias), kOk;
}
