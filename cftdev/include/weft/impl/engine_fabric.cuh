// The transfers under a Queue, as CFT's own instructions. One elected thread issues them, or for a
// pullRed the group's first warp. engine_mapped.cuh has the same members.
#pragma once

#include "weft/fence.cuh"
#include "weft/wait.cuh"
#if WEFT_CPU
#include "weft/impl/instructions_cpu.cuh"
#else
#include "weft/impl/instructions_fabric.cuh"
#endif

namespace weft::impl {

using isa::Phase;

template <class Coop>
class Engine {
 public:
  // What can be done at all; Endpoints says whether this machine does it.
  static constexpr bool kCounts = true;
  static constexpr bool kMulticastsMasked = true;
  template <class R>
  static constexpr bool kMulticasts = true;
  template <class R>
  static constexpr bool kPulls = isa::kCanPull<R>;

  WEFT_FN Engine(Shared memory, Site site) : barrier_(memory) {
    if (issues()) isa::barrierInit(barrier_, 1, site);
  }

  template <class R, bool kMultimem>
  WEFT_FN void write(Remote to, Shared from, u32 bytes, Site site) {
    if (!issues()) return;
    if constexpr (kSame<R, Copy>) {
      isa::tryPut<kMultimem>(to, from, bytes, barrier_, site);
    } else {
      isa::tryRed<R, kMultimem>(to, from, bytes, barrier_, site);
    }
  }

  template <class R, bool kMultimem>
  WEFT_FN void writeCounted(Remote to, u64 counter, Shared from, u32 bytes, Site site) {
    if (!issues()) return;
    if constexpr (kSame<R, Copy>) {
      isa::tryPutCounted<kMultimem>(to, counter, from, bytes, barrier_, site);
    } else {
      isa::tryRedCounted<R, kMultimem>(to, counter, from, bytes, barrier_, site);
    }
  }

  template <bool kMultimem>
  WEFT_FN void writeMasked(Remote to, Shared from, u16 mask, Site site) {
    if (issues()) isa::tryPutMasked<kMultimem>(to, from, kUnitBytes, mask, barrier_, site);
  }

  // Sets the value that writeWord sends. No earlier writeWord may be in flight.
  WEFT_FN void setWord(u64 value, Site site) {
    if (!issues()) return;
    word().store(Unit{static_cast<u32>(value), static_cast<u32>(value >> 32), 0, 0}, site);
    fenceShared(site);
  }

  template <class R, bool kMultimem>
  WEFT_FN void writeWord(Remote to, u64, Site site) {
    write<R, kMultimem>(to, word(), kUnitBytes, site);
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site site) {
    if (issues()) isa::tryGet(to, from, bytes, barrier_, site);
  }

  // Each lane submits at once, so that only the elected one is left with anything to complete.
  template <class R>
  WEFT_FN void pullRed(Shared to, Remote from, u32 bytes, Site site) {
    if (Coop::rank() >= kWarpThreads) return;
    Warp::sync(site);
    isa::tryPullRed<R>(to, from, bytes, barrier_, site);
    isa::submit(site);
    Warp::sync(site);
  }

  WEFT_FN void submit(Site site) {
    if (issues()) isa::submit(site);
  }

  WEFT_FN void awaitSources(Site site) {
    if (!issues()) return;
    isa::submit(site);
    isa::waitReads(site);
  }

  // Ends the phase. Only the elected thread learns how it went; it is not done if the wait gave up.
  WEFT_FN Phase complete(u32 tx, const Watch& watch, Site site) {
    Phase phase{true, false, 0};
    if (issues()) {
      // Puts credit the barrier before they copy: without the submit it would report completion early.
      isa::submit(site);
      isa::barrierArrive(barrier_, tx, site);
      watch.awaitTransfers([&] { return (phase = isa::barrierTest(barrier_, parity_, site)).done; });
    }
    parity_ ^= 1;
    return phase;
  }

  WEFT_FN void retire(Site site) {
    if (issues()) isa::barrierRetire(barrier_, site);
  }

 private:
  WEFT_FN static bool issues() { return isElected<Coop>(); }
  WEFT_FN Shared word() const { return barrier_ + kUnitBytes; }

  Shared barrier_;
  u32 parity_ = 0;
};

}  // namespace weft::impl
