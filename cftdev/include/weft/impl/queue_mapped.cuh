// Queue over peer-mapped memory: bulk copies on sm_90 and later, else the group's loads and stores.
#pragma once

#include "weft/fence.cuh"
#include "weft/impl/instructions_mapped.cuh"
#include "weft/wait.cuh"

namespace weft {

template <class Coop>
class Queue {
 public:
  WEFT_FN Queue(Shared barrier, const Watch& watch, Site = {}) : barrier_(barrier), watch_(watch) {
#if WEFT_SM90
    if (issues()) {
      isa::barrierInit(barrier_, 1);
      fenceShared();
    }
#endif
  }

  WEFT_FN void handOver(Site = {}) {
    Coop::sync();
    if (issues()) fenceShared();
  }

  WEFT_FN void putMasked(Remote to, Shared from, u16 mask, Site = {}) {
    for (u32 byte = Coop::rank(); byte < kUnitBytes; byte += Coop::size()) {
      if (mask >> byte & 1) isa::mapped(to + byte).store((from + byte).load<u8>());
    }
  }

#if WEFT_SM90
  WEFT_FN void put(Remote to, Shared from, u32 bytes, Site = {}) {
    if (issues() && bytes != 0) isa::bulkStore(to, from, bytes);
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site = {}) {
    if (pendingTx_ + bytes > kMaxPhaseTx) (void)flush();
    if (!healthy_) return;
    pendingTx_ += bytes;
    if (issues() && bytes != 0) isa::bulkLoad(to, from, bytes, barrier_);
  }

  WEFT_FN void flushShared(Site = {}) {
    if (issues()) {
      isa::bulkCommit();
      isa::bulkWaitReads();
    }
    Coop::sync();
  }

  [[nodiscard]] WEFT_FN bool flush(Site = {}) {
    bool complete = healthy_;
    if (issues()) {
      isa::bulkCommit();
      isa::bulkWait();
      if (pendingTx_ != 0) {
        isa::barrierArrive(barrier_, pendingTx_);
        complete = watch_.await([&] { return isa::barrierTest(barrier_, parity_); }, [] { return kNoRank; });
      }
    }
    parity_ ^= pendingTx_ != 0;
    pendingTx_ = 0;
    return healthy_ = Coop::all(complete);
  }

  [[nodiscard]] WEFT_FN bool close(Site = {}) {
    const bool flushed = flush();
    if (issues()) isa::barrierRetire(barrier_);
    return flushed;
  }
#else
  WEFT_FN void put(Remote to, Shared from, u32 bytes, Site = {}) {
    for (u32 at = Coop::rank() * kUnitBytes; at < bytes; at += Coop::size() * kUnitBytes) {
      isa::mapped(to + at).store((from + at).load<Unit>());
    }
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site = {}) {
    for (u32 at = Coop::rank() * kUnitBytes; at < bytes; at += Coop::size() * kUnitBytes) {
      (to + at).store(isa::mapped(from + at).load<Unit>());
    }
  }

  WEFT_FN void flushShared(Site = {}) { Coop::sync(); }

  [[nodiscard]] WEFT_FN bool flush(Site = {}) {
    Coop::sync();
    return true;
  }

  [[nodiscard]] WEFT_FN bool close(Site = {}) { return flush(); }
#endif

 private:
  WEFT_FN static bool issues() { return Coop::rank() == 0; }

  Shared barrier_;
  Watch watch_;
  u32 pendingTx_ = 0;
  u32 parity_ = 0;
  bool healthy_ = true;
};

}  // namespace weft
