// Fences between proxies: the ways in which memory can be reached.
#pragma once

#include "weft/coop.cuh"
#if !WEFT_CPU
#include "weft/impl/fences_gpu.cuh"
#endif

namespace weft {

// Orders earlier accesses through kEarlier before later ones through kLater, on any rank. It takes a
// release before the signal and an acquire after it. A fence does not wait for an operation in flight.
template <Proxy kEarlier, Proxy kLater, Order kOrder>
WEFT_FN void fence([[maybe_unused]] Site site = {}) {
#if WEFT_CPU
  cpu::machine->fence(kEarlier, kLater, kOrder, site);
#else
  constexpr bool kPointersOnly = kEarlier == Proxy::kGeneric && kLater == Proxy::kGeneric;
  if constexpr (WEFT_FABRIC && !kPointersOnly) {
    isa::fenceProxies<kEarlier, kLater, kOrder>();
  } else {
    // On mapped, a Queue's bulk copies use the async proxy.
    isa::fenceSystem<kOrder, WEFT_BULK_COPIES && !kPointersOnly>();
  }
#endif
}

// The same for accesses by pointer, and among this rank's threads only, which is cheaper.
template <Order kOrder>
WEFT_FN void fenceOwnThreads([[maybe_unused]] Site site = {}) {
#if WEFT_CPU
  cpu::machine->fence(Proxy::kGeneric, Proxy::kGeneric, kOrder, site);
#else
  isa::fenceDevice<kOrder>();
#endif
}

// Orders threads' accesses to shared memory against a Queue's, both ways. The issuing thread runs it
// after a sync with those threads.
WEFT_FN void fenceShared([[maybe_unused]] Site site = {}) {
#if WEFT_CPU
  cpu::machine->fenceShared(site);
#elif WEFT_FABRIC || WEFT_BULK_COPIES
  isa::fenceAsyncShared();
#endif
}

// After flushed puts or gets, before the flag that lets a peer use that memory by pointer.
WEFT_FN void releaseTransfers(Site site = {}) {
  fence<Proxy::kFabric, Proxy::kGeneric, Order::kRelease>(site);
}

// The same after gets alone, once their data has been used. A load that has returned needs no fence.
WEFT_FN void releaseGets(Site site = {}) {
  if constexpr (!WEFT_AS_MAPPED) releaseTransfers(site);
}

// After such a flag or a counter was seen, before the memory is used by pointer.
WEFT_FN void acquireTransfers(Site site = {}) {
  fence<Proxy::kFabric, Proxy::kGeneric, Order::kAcquire>(site);
}

// After using memory by pointer, before the flag that lets a peer put over it or get from it.
WEFT_FN void releaseToPeers(Site site = {}) { fence<Proxy::kGeneric, Proxy::kFabric, Order::kRelease>(site); }

// The same, where the end of a kernel lies between the use and the peer's transfer. Over mapped memory
// that end is release enough; CFT does not promise that.
WEFT_FN void releaseEarlierKernels(Site site = {}) {
  if constexpr (!WEFT_AS_MAPPED) releaseToPeers(site);
}

// The same, where this thread may just have released its transfers. Over mapped memory one fence does both.
WEFT_FN void releaseToPeersToo(bool transfersReleased, Site site = {}) {
  if (!WEFT_AS_MAPPED || !transfersReleased) releaseToPeers(site);
}

// After such a flag was seen, before the put or get.
WEFT_FN void acquireFromPeers(Site site = {}) {
  fence<Proxy::kGeneric, Proxy::kFabric, Order::kAcquire>(site);
}

}  // namespace weft
