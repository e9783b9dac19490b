// Fences between proxies: the ways in which memory can be reached.
#pragma once

#include "weft/base.cuh"

namespace weft {

// kGeneric is an access by pointer; kFabric is the endpoint side of a put or get.
enum class Proxy { kGeneric, kFabric };

enum class Order { kAcquire, kRelease };

// Orders earlier accesses through kEarlier before later ones through kLater, on any rank. It takes a
// release before the signal and an acquire after it. A fence does not wait for an operation in flight.
template <Proxy kEarlier, Proxy kLater, Order kOrder>
WEFT_FN void fence(Site = {}) {
#if WEFT_CPU
  __atomic_thread_fence(kOrder == Order::kAcquire ? __ATOMIC_ACQUIRE : __ATOMIC_RELEASE);
#elif WEFT_SM90
  // On mapped, a Queue's operations are bulk copies, which use the async proxy.
  constexpr bool kCrossesAsync = WEFT_STAGED && (kEarlier == Proxy::kFabric || kLater == Proxy::kFabric);
  if constexpr (kOrder == Order::kAcquire) asm volatile("fence.acquire.sys;" ::: "memory");
  if constexpr (kCrossesAsync) asm volatile("fence.proxy.async.global;" ::: "memory");
  if constexpr (kOrder == Order::kRelease) asm volatile("fence.release.sys;" ::: "memory");
#else
  asm volatile("fence.acq_rel.sys;" ::: "memory");
#endif
}

// Orders threads' accesses to shared memory against a Queue's, both ways. The issuing thread runs it
// after a sync with those threads.
WEFT_FN void fenceShared(Site = {}) {
#if WEFT_SM90
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// After flushed puts or gets, before the flag that lets a peer use that memory by pointer.
WEFT_FN void releaseTransfers(Site site = {}) {
  fence<Proxy::kFabric, Proxy::kGeneric, Order::kRelease>(site);
}

// After such a flag or a counter was seen, before the memory is used by pointer.
WEFT_FN void acquireTransfers(Site site = {}) {
  fence<Proxy::kFabric, Proxy::kGeneric, Order::kAcquire>(site);
}

// After using memory by pointer, before the flag that lets a peer put over it or get from it.
WEFT_FN void releaseToPeers(Site site = {}) { fence<Proxy::kGeneric, Proxy::kFabric, Order::kRelease>(site); }

// After such a flag was seen, before the put or get.
WEFT_FN void acquireFromPeers(Site site = {}) {
  fence<Proxy::kGeneric, Proxy::kFabric, Order::kAcquire>(site);
}

}  // namespace weft
