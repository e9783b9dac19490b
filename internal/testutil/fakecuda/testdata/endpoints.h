// Logical endpoints and cliques. Only cuGetProcAddress gives these calls out.
#pragma once

#include "memory.h"

constexpr int kUnicastAttribute = 153, kMulticastEndpointAttribute = 154, kCountedAttribute = 155,
              kOwnAccessAttribute = 156;
constexpr int kUnicastClique = 2, kMulticastEndpointClique = 3, kCliqueTypes = 4;

struct EndpointProp {
  uint32_t type;
  uint32_t deviceOrCount;
  uint64_t bytes;
  uint32_t handleTypes, flags;
};

// What an id stands for. Imports share the team with the original.
struct Endpoint {
  bool multicast, counted;
  uint64_t bytes;
  std::shared_ptr<Team> team;
  bool imported = false;
  int queries = 0, bindings = 0;
  bool seenReady = false;
};

inline std::map<uint32_t, uint32_t> reservedIds;  // the count at each first id
inline std::map<uint32_t, Endpoint> endpoints;

inline Endpoint& endpointOf(uint32_t id) {
  REQUIRE(endpoints.count(id) == 1);
  return endpoints.at(id);
}

// Whether an id is reserved and has no endpoint.
inline bool vacant(uint32_t id) {
  auto range = reservedIds.upper_bound(id);
  if (range == reservedIds.begin() || endpoints.count(id) == 1) return false;
  --range;
  return id - range->first < range->second;
}

inline uint64_t largestEndpoint() { return setting("FAKE_CUDA_ENDPOINT_MIB", 4 << 20) << 20; }

inline void checkEndpointProp(const EndpointProp* prop, int gpu) {
  REQUIRE((prop->type == 1 || prop->type == 2) && prop->handleTypes <= 1 && prop->flags <= 1);
  REQUIRE(prop->flags == 0 || has(gpu, kCountedAttribute));
  if (prop->type == 1) REQUIRE(prop->deviceOrCount == unsigned(gpu) && has(gpu, kUnicastAttribute));
  if (prop->type == 2) REQUIRE(prop->deviceOrCount >= 2 && prop->deviceOrCount <= unsigned(gpuCount()));
}

HIDDEN_API cuLogicalEndpointGetLimits(uint64_t* alignment, uint64_t* largest, const EndpointProp* prop) {
  UnsafeCall call;
  checkEndpointProp(prop, call.gpu);
  MAY_FAIL(call.gpu);
  return *alignment = bindAlignment(), *largest = largestEndpoint(), kOk;
}

HIDDEN_API cuLogicalEndpointIdReserve(uint32_t* first, uint32_t count) {
  UnsafeCall call;
  REQUIRE(count > 0);
  MAY_FAIL(call.gpu);
  *first = reservedIds.empty() ? 0 : reservedIds.rbegin()->first + reservedIds.rbegin()->second;
  reservedIds[*first] = count;
  return kOk;
}

HIDDEN_API cuLogicalEndpointIdRelease(uint32_t first, uint32_t count) {
  UnsafeCall call;
  REQUIRE(reservedIds.count(first) == 1 && reservedIds[first] == count);
  REQUIRE(endpoints.lower_bound(first) == endpoints.lower_bound(first + count));
  reservedIds.erase(first);
  return injected(__func__, call.gpu);
}

HIDDEN_API cuLogicalEndpointCreate(uint32_t id, const EndpointProp* prop) {
  UnsafeCall call;
  checkEndpointProp(prop, call.gpu);
  REQUIRE(vacant(id));
  REQUIRE(prop->bytes > 0 && prop->bytes % bindAlignment() == 0 && prop->bytes <= largestEndpoint());
  REQUIRE(prop->flags == 0 || prop->bytes <= uint64_t{256} << 30);
  MAY_FAIL(call.gpu);
  const bool multicast = prop->type == 2;
  if (prop->handleTypes != 0 && !hasChannel(call.gpu)) return kNotPermitted;
  const Team team{multicast ? prop->deviceOrCount : 1, prop->handleTypes != 0 ? kFabricHandle : 0};
  Endpoint endpoint{multicast, prop->flags == 1, prop->bytes, std::make_shared<Team>(team)};
  if (!multicast) endpoint.team->join(prop->deviceOrCount, kUnicastClique);
  endpoints.emplace(id, endpoint);
  return kOk;
}

HIDDEN_API cuLogicalEndpointAddDevice(uint32_t id, int gpu) {
  UnsafeCall call;
  REQUIRE(endpointOf(id).multicast && has(gpu, kMulticastEndpointAttribute));
  MAY_FAIL(gpu);
  return endpointOf(id).team->join(gpu, kMulticastEndpointClique), kOk;
}

// An endpoint is ready at the third query. Waiting for one whose team is not full would never end.
HIDDEN_API cuLogicalEndpointQuery(uint32_t first, uint32_t count, int* ready) {
  UnsafeCall call;
  MAY_FAIL(call.gpu);
  *ready = 7;  // any value but zero
  for (uint32_t id = first; id < first + count; ++id) {
    Endpoint& endpoint = endpointOf(id);
    REQUIRE(endpoint.team->full());
    const bool never = settingIs("FAKE_CUDA_NEVER_READY", endpoint.multicast ? "multicast" : "unicast");
    if (++endpoint.queries < 3 || never) *ready = 0;
  }
  for (uint32_t id = first; id < first + count; ++id) endpointOf(id).seenReady |= *ready != 0;
  return kOk;
}

HIDDEN_API cuLogicalEndpointBindMem(uint32_t id, int gpu, uint64_t offset, MemoryHandle* memory,
                                    uint64_t memoryOffset, uint64_t bytes, uint64_t flags) {
  UnsafeCall call;
  Endpoint& endpoint = endpointOf(id);
  REQUIRE(endpoint.seenReady && live.count(memory) == 1 && memoryOffset == 0 && flags == 0);
  REQUIRE(offset + bytes <= endpoint.bytes && (endpoint.multicast || !endpoint.imported));
  MAY_FAIL(gpu);
  if (endpoint.team->refused()) return kOutOfMemory;
  endpoint.team->bind(gpu, offset, **memory, bytes);
  ++endpoint.bindings;
  refusalsLeft[gpu] = 2;
  return kOk;
}

HIDDEN_API cuLogicalEndpointUnbind(uint32_t id, int gpu, uint64_t offset, uint64_t bytes) {
  UnsafeCall call;
  endpointOf(id).team->unbind(gpu, offset, bytes);
  REQUIRE(endpointOf(id).bindings-- > 0);
  refusalsLeft[gpu] = 0;
  return injected(__func__, gpu);
}

HIDDEN_API cuLogicalEndpointDestroy(uint32_t id) {
  UnsafeCall call;
  REQUIRE(endpointOf(id).bindings == 0);
  endpoints.erase(id);
  return injected(__func__, call.gpu);
}

HIDDEN_API cuDeviceGetCliqueCount(size_t* count, int gpu) {
  MAY_FAIL(gpu);
  return *count = kCliqueTypes, kOk;
}

HIDDEN_API cuDeviceGetCliqueInfo(uint32_t (*cliques)[2], size_t* count, int gpu) {
  REQUIRE(*count >= kCliqueTypes);
  MAY_FAIL(gpu);
  for (int i = 0; i < kCliqueTypes; ++i) {
    const int type = kCliqueTypes - 1 - i;
    cliques[i][0] = type;
    cliques[i][1] = cliqueOf(gpu, type);
  }
  return *count = kCliqueTypes, kOk;
}
