// The transfers under a Queue, over peer-mapped memory. Unicast puts and gets are bulk copies on sm_90
// and later. Everything else goes through the registers of the whole group.
#pragma once

#include "weft/fence.cuh"
#include "weft/impl/registers_mapped.cuh"
#include "weft/wait.cuh"

namespace weft::impl {

// Nothing here reports a failure: a bad access faults the context, as any pointer's does.
struct Phase {
  bool done;
  static constexpr bool failed = false;
  static constexpr u8 report = 0;
};

template <class Coop>
class Engine {
 public:
  static constexpr bool kCounts = false;
  static constexpr bool kMulticastsMasked = false;
  template <class R>
  static constexpr bool kMulticasts = kSwitchWrites<R>;
  template <class R>
  static constexpr bool kPulls = kSwitchPulls<R>;

  WEFT_FN Engine(Shared memory, Site) : barrier_(memory) {
    if (WEFT_BULK_COPIES && issues()) {
      isa::barrierInit(barrier_, 1);
      fenceShared();
    }
  }

  template <class R, bool kMultimem>
  WEFT_FN void write(Remote to, Shared from, u32 bytes, Site) {
    if constexpr (kMultimem) isa::fenceAliases();
    if constexpr (kSame<R, Copy> && !kMultimem && WEFT_BULK_COPIES) {
      if (issues()) isa::bulkStore(to, from, bytes);
    } else {
      each<Unit>(bytes, [&](u32 at) { writeUnit<R, kMultimem>(to + at, (from + at).load<Unit>()); });
    }
    if constexpr (kMultimem) isa::fenceAliases();
  }

  template <bool kMultimem>
  WEFT_FN void writeMasked(Remote to, Shared from, u16 mask, Site) {
    each<u8>(kUnitBytes, [&](u32 at) {
      if (mask >> at & 1) isa::mapped(to + at).store((from + at).load<u8>());
    });
  }

  WEFT_FN void setWord(u64, Site) {}

  template <class R, bool kMultimem>
  WEFT_FN void writeWord(Remote to, u64 value, Site) {
    if (!issues()) return;
    if constexpr (!kSame<R, Copy>) {
      reduceInto<R, kMultimem>(to, value);
    } else if constexpr (kMultimem) {
      isa::multimemStoreWord(to, value);
    } else {
      isa::storeWord(to, value);
    }
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site) {
    if constexpr (WEFT_BULK_COPIES) {
      fetching_ += bytes;
      if (issues()) isa::bulkLoad(to, from, bytes, barrier_);
    } else {
      each<Unit>(bytes, [&](u32 at) { (to + at).store(isa::mapped(from + at).load<Unit>()); });
    }
  }

  template <class R>
  WEFT_FN void pullRed(Shared to, Remote from, u32 bytes, Site) {
    isa::fenceAliases();
    each<Unit>(bytes, [&](u32 at) { (to + at).store(pullUnit<R>(from + at)); });
    isa::fenceAliases();
  }

  // What went through registers must be ordered before later bulk copies, as CFT's transfers would be.
  WEFT_FN void submit(Site) {
    if (WEFT_BULK_COPIES && usedRegisters_) isa::fenceAsync();
    usedRegisters_ = false;
    if (WEFT_BULK_COPIES && issues()) isa::bulkCommit();
  }

  WEFT_FN void awaitSources(Site site) {
    submit(site);
    if (WEFT_BULK_COPIES && issues()) isa::bulkWaitReads();
  }

  // Plain stores and reds are waited for by the release fence that must follow.
  WEFT_FN Phase complete(u32, const Watch& watch, Site site) {
    bool done = true;
    submit(site);
    if (WEFT_BULK_COPIES && issues()) {
      isa::bulkWait();
      if (fetching_ != 0) {
        isa::barrierArrive(barrier_, fetching_);
        done = watch.awaitTransfers([&] { return isa::barrierTest(barrier_, parity_); });
      }
    }
    parity_ ^= fetching_ != 0;
    fetching_ = 0;
    return {done};
  }

  WEFT_FN void retire(Site) {
    if (WEFT_BULK_COPIES && issues()) isa::barrierRetire(barrier_);
  }

 private:
  WEFT_FN static bool issues() { return isElected<Coop>(); }

  // Deals out the offsets of the Pieces in `bytes` to the group's threads.
  template <class Piece, class Visit>
  WEFT_FN void each(u32 bytes, Visit visit) {
    usedRegisters_ = true;
    for (u32 at = Coop::rank() * sizeof(Piece); at < bytes; at += Coop::size() * sizeof(Piece)) visit(at);
  }

  Shared barrier_;
  u32 fetching_ = 0;
  u32 parity_ = 0;
  bool usedRegisters_ = false;
};

}  // namespace weft::impl
