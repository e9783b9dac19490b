// Passing memory from one rank to another, with the right fences on both sides. Both name the same
// handoff, for what was done to the memory and what will be done next.
#pragma once

#include "weft/context.cuh"
#include "weft/queue.cuh"

namespace weft {

template <Proxy kProducer, Proxy kConsumer>
struct Handoff {
  // Completes the group's transfers and pointer accesses, then raises a flag: a unit of a window that
  // holds nothing else. Use growing values and never reset a flag, since a retry may raise it twice.
  template <class Coop, class To>
  WEFT_FN static Status notify(Queue<Coop>& queue, To flag, u64 value, Site site = {}) {
    if (!queue.flush(site)) return queue.status();
    if constexpr (kProducer == Proxy::kGeneric) Coop::sync(site);
    if (Coop::rank() == 0) fence<kProducer, kConsumer, Order::kRelease>(site);
    return queue.retrying([&] { queue.signal(flag, value, site); }, site);
  }

  // Waits until a flag has reached value, allowing for wraparound. A timeout will blame `peer`.
  template <class Coop>
  [[nodiscard]] WEFT_FN static bool await(const Context& context, Local flag, u64 value, u32 peer,
                                          Site site = {}) {
    return Coop::all(Coop::rank() != 0 || reach(context, flag, value, peer, site), site);
  }

  // Waits for `bytes` more of counted transfers. Their senders need no notify. Bytes sent for a later
  // wait count toward this one, so hold senders back or alternate between counters.
  template <class Coop>
  [[nodiscard]] WEFT_FN static bool waitCounted(const Context& context, Counter counter, u64 bytes,
                                                u32 peer = kNoRank, Site site = {}) {
    static_assert(kProducer == Proxy::kFabric,
                  "a counter follows puts and reds: use PutThenLoad or PutThenGet");
    const auto wait = [&] {
      return reach(context, counter.local, counter.total().fetchAdd(bytes, site) + bytes, peer, site);
    };
    return Coop::all(Coop::rank() != 0 || wait(), site);
  }

 private:
  WEFT_FN static bool reach(const Context& context, Local word, u64 value, u32 peer, Site site) {
    const auto reached = [&] { return static_cast<i64>(word.poll(site) - value) >= 0; };
    if (!context.watch.await(reached, [&] { return peer; })) return false;
    fence<kProducer, kConsumer, Order::kAcquire>(site);
    return true;
  }
};

// "Put" stands for reds too, and "get" for pullReds.
using PutThenLoad = Handoff<Proxy::kFabric, Proxy::kGeneric>;
using PutThenGet = Handoff<Proxy::kFabric, Proxy::kFabric>;
using StoreThenGet = Handoff<Proxy::kGeneric, Proxy::kFabric>;
// Credits: the memory has been read, and may be overwritten.
using LoadThenPut = StoreThenGet;
using GetThenStore = PutThenLoad;
using GetThenPut = PutThenGet;

// Lets the group load what it has itself put into its own rank's endpoint.
template <class Coop>
WEFT_FN Status seeOwnPuts(Queue<Coop>& queue, Site site = {}) {
  if (!queue.flush(site)) return queue.status();
  if (Coop::rank() == 0) {
    releaseTransfers(site);
    acquireTransfers(site);
  }
  Coop::sync(site);
  return queue.status();
}

}  // namespace weft
