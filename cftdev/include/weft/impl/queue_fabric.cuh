// Queue over CFT's own instructions. The group's first thread issues them all.
#pragma once

#include "weft/fence.cuh"
#include "weft/impl/instructions_cpu.cuh"
#include "weft/wait.cuh"

namespace weft {

template <class Coop>
class Queue {
 public:
  WEFT_FN Queue(Shared barrier, const Watch& watch, Site site = {}) : barrier_(barrier), watch_(watch) {
    if (issues()) isa::barrierInit(barrier_, 1, site);
  }

  WEFT_FN void handOver(Site site = {}) {
    Coop::sync(site);
    if (issues()) fenceShared(site);
  }

  WEFT_FN void put(Remote to, Shared from, u32 bytes, Site site = {}) {
    if (admit(bytes / kUnitBytes, site)) isa::tryPut(to, from, bytes, barrier_, site);
  }

  WEFT_FN void putMasked(Remote to, Shared from, u16 mask, Site site = {}) {
    if (admit(1, site)) isa::tryPutMasked(to, from, kUnitBytes, mask, barrier_, site);
  }

  // counter is an offset in the same endpoint. It grows by `bytes` once the data is in place.
  WEFT_FN void putCounted(Remote to, u64 counter, Shared from, u32 bytes, Site site = {}) {
    if (admit(bytes / kUnitBytes, site)) isa::tryPutCounted(to, counter, from, bytes, barrier_, site);
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site site = {}) {
    if (admit(bytes, site)) isa::tryGet(to, from, bytes, barrier_, site);
  }

  WEFT_FN void flushShared(Site site = {}) {
    if (issues() && pendingTx_ != 0) {
      isa::submit(site);
      isa::waitReads(site);
    }
    Coop::sync(site);
  }

  [[nodiscard]] WEFT_FN bool flush(Site site = {}) {
    if (pendingTx_ == 0) return healthy_;
    healthy_ = Coop::all(!issues() || completePhase(site), site);
    pendingTx_ = 0;
    parity_ ^= 1;
    return healthy_;
  }

  [[nodiscard]] WEFT_FN bool close(Site site = {}) {
    const bool flushed = flush(site);
    if (issues()) isa::barrierRetire(barrier_, site);
    return flushed;
  }

 private:
  WEFT_FN static bool issues() { return Coop::rank() == 0; }

  // Makes room for a transfer in this phase, and tells the calling thread whether to issue it.
  WEFT_FN bool admit(u32 tx, Site site) {
    if (pendingTx_ + tx > kMaxPhaseTx) (void)flush(site);
    if (!healthy_) return false;
    pendingTx_ += tx;
    return issues() && tx != 0;
  }

  WEFT_FN bool completePhase(Site site) {
    // Puts credit the barrier before they copy: without the submit it would report completion early.
    isa::submit(site);
    isa::barrierArrive(barrier_, pendingTx_, site);
    isa::Phase phase{};
    const auto done = [&] { return (phase = isa::barrierTest(barrier_, parity_, site)).done; };
    if (!watch_.await(done, [] { return kNoRank; })) return false;
    return !phase.failed || watch_.fail(Fault::kFabric, phase.report);
  }

  Shared barrier_;
  Watch watch_;
  u32 pendingTx_ = 0;
  u32 parity_ = 0;
  bool healthy_ = true;
};

}  // namespace weft
