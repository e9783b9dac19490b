// Transfers between shared memory and endpoints: CFT's operations, on every transport.
#pragma once

#include "weft/impl/route.cuh"
#if WEFT_MAPPED
#include "weft/impl/engine_mapped.cuh"
#else
#include "weft/impl/engine_fabric.cuh"
#endif

namespace weft {

// The shared memory that a queue needs, aligned to 16 bytes.
constexpr u32 kQueueBytes = 32;

// A barrier phase counts written units and read bytes, up to this many in all: 16 MiB of puts, or 1 MiB of
// gets.
constexpr u32 kMaxPhaseTx = (1u << 20) - 1;

// How a queue's transfers have gone. A failure is permanent, and the host is told of it.
struct [[nodiscard]] Status {
  enum : u8 {
    kComplete,
    kFailed,     // the fabric reported an error, and any part of the transfers may have happened
    kAbandoned,  // the wait timed out, or the communicator failed
  } outcome;
  // The hardware's opaque report, after kFailed.
  u8 report;

  WEFT_FN explicit operator bool() const { return outcome == kComplete; }
};

// A Queue belongs to one group of threads: a Thread, a Warp or a Cta. Every member makes every call,
// with equal arguments. Addresses and sizes are multiples of 16 bytes.
//
// `to` is a Remote, or a Multicast for the multimem form. Transfers are not ordered among themselves,
// and need not start, until a flush. The queue flushes on its own to keep within the hardware's limit on
// bytes in flight, and to emulate what the hardware lacks.
//
// kMindsLimit may be false if no phase can reach kMaxPhaseTx, which saves a flush's code at every transfer.
template <class Coop, bool kMindsLimit = true>
class Queue {
 public:
  // memory is the queue's until close().
  WEFT_FN Queue(Shared memory, const Endpoints& endpoints, const Watch& watch, Site site = {})
      : engine_(memory, site), memory_(memory), endpoints_(endpoints), watch_(watch) {}

  // Due after threads have used shared memory, before a transfer from it or into it.
  WEFT_FN void handOver(Site site = {}) {
    Coop::sync(site);
    if (Coop::rank() < kWarpThreads) fenceShared(site);
  }

  template <class To>
  WEFT_FN void put(To to, Shared from, u32 bytes, Site site = {}) {
    write<Copy>(to, from, bytes, site);
  }

  // Puts one unit, for a ragged tail. Bit i of the mask selects byte i.
  template <class To>
  WEFT_FN void putMasked(To to, Shared from, u16 mask, Site site = {}) {
    impl::route<Engine::kMulticastsMasked>(endpoints_, to, [&](Remote place, auto multimem) {
      if (admit(1, site)) engine_.template writeMasked<multimem.kIs>(place, from, mask, site);
    });
  }

  // Reduces into the endpoint, atomically per element. Over PCIe it fails the communicator instead.
  template <Op kOp, class T, class To>
  WEFT_FN void red(To to, Shared from, u32 bytes, Site site = {}) {
    if (WEFT_FABRIC == 0 && endpoints_.has(kPcie)) return void(watch_.fail(Fault::kNoAtomics, kNoRank));
    if constexpr (checkRed<kOp, T>()) write<Reduction<kOp, T>>(to, from, bytes, site);
  }

  // As put and red, and each receiver's counter then grows by `bytes`. `counter` is its offset in the
  // same endpoint: aligned to 256, and outside the data.
  template <class To>
  WEFT_FN void putCounted(To to, u64 counter, Shared from, u32 bytes, Site site = {}) {
    writeCounted<Copy>(to, counter, from, bytes, site);
  }

  template <Op kOp, class T, class To>
  WEFT_FN void redCounted(To to, u64 counter, Shared from, u32 bytes, Site site = {}) {
    if constexpr (checkRed<kOp, T>()) writeCounted<Reduction<kOp, T>>(to, counter, from, bytes, site);
  }

  // Puts a 64-bit flag, whole, in the first half of a unit that holds nothing else. It orders nothing.
  template <class To>
  WEFT_FN void signal(To to, u64 value, Site site = {}) {
    writeWord<Copy>(to, value, site);
  }

  WEFT_FN void get(Shared to, Remote from, u32 bytes, Site site = {}) {
    if (admit(bytes, site)) engine_.get(to, from, bytes, site);
  }

  // Reads from every rank and reduces. On fabric it takes 140 registers: keep to 256 threads.
  template <Op kOp, class T>
  WEFT_FN void pullRed(Shared to, Multicast from, u32 bytes, Site site = {}) {
    using R = Reduction<kOp, T>;
    static_assert(!kSame<Coop, Thread>, "pullRed needs a whole warp: use Queue<Warp> or Queue<Cta>");
    static_assert(
        R::kPull,
        "pullRed has no such reduction. It has sum, min, max, and, or and xor of 32- and 64-bit integers; "
        "sum, min and max of Half, BFloat, E4M3 and E5M2; and sum of float");
    if constexpr (R::kPull) {
      if constexpr (Engine::template kPulls<R>) {
        if (endpoints_.has(kHardwareMulticast)) {
          if (admit(bytes, site)) engine_.template pullRed<R>(to, endpoints_.multimem(from), bytes, site);
          return;
        }
      }
      emulatePullRed<R>(to, from, bytes, site);
    }
  }

  // Starts the transfers so far. On Blackwell it also waits for the puts and reds.
  WEFT_FN void submit(Site site = {}) {
    if (pendingTx_ != 0) engine_.submit(site);
  }

  // Returns when the sources of the transfers so far may be overwritten.
  WEFT_FN void flushSmem(Site site = {}) {
    if (pendingTx_ != 0) engine_.awaitSources(site);
    repeatable_ = false;
    Coop::sync(site);
  }

  // Returns when the transfers so far are complete. What was read may then be loaded; what was written
  // still needs a fence before anyone else may rely on it.
  WEFT_FN Status flush(Site site = {}) {
    if (pendingTx_ != 0 && !endPhase(site)) giveUp();
    return status_;
  }

  // Flushes, then runs issue(), which makes transfers and nothing else, and flushes those. If the fabric
  // reports an error it runs issue() again, provided that all of them can safely happen twice: that
  // rules out counted transfers, and reds that add or xor. Nobody may reuse their targets meanwhile.
  template <class Issue>
  WEFT_FN Status transact(Issue issue, Site site = {}) {
    if (!flush(site)) return status_;
    return retrying(issue, site);
  }

  // As transact, where nothing has been issued since the last flush. With kRepeatsGets some gets may have
  // been, which issue() makes again when it is run again.
  template <bool kRepeatsGets = false, class Issue>
  WEFT_FN Status retrying(Issue issue, Site site = {}) {
    if (!status_) return status_;
    WEFT_NO_UNROLL
    for (u32 attempt = 1;; ++attempt) {
      repeatable_ = kRepeatsGets || pendingTx_ == 0;
      issue();
      if (pendingTx_ == 0 || endPhase(site)) return status_;
      if (status_.outcome != Status::kFailed || !repeatable_ || attempt == kAttempts) break;
      status_ = {};
    }
    giveUp();
    return status_;
  }

  // Due before the CTA ends or reuses the queue's memory.
  WEFT_FN Status close(Site site = {}) {
    const Status status = flush(site);
    engine_.retire(site);
    Coop::sync(site);
    return status;
  }

  WEFT_FN Status status() const { return status_; }
  WEFT_FN const Endpoints& endpoints() const { return endpoints_; }

 private:
  using Engine = impl::Engine<Coop>;
  using Count = Reduction<Op::kSum, u64>;
  static constexpr u32 kAttempts = 4;

  template <Op kOp, class T>
  WEFT_FN static constexpr bool checkRed() {
    static_assert(
        Reduction<kOp, T>::kRed,
        "red has no such reduction. It has sum, min, max, and, or and xor of 32- and 64-bit integers; "
        "sum, min and max of Half and BFloat; and sum of float and double");
    return Reduction<kOp, T>::kRed;
  }

  // Makes room for a transfer in this phase, and tells whether to issue it.
  WEFT_FN bool admit(u32 tx, Site site) {
    if (kMindsLimit && pendingTx_ + tx > kMaxPhaseTx) (void)flush(site);
    if (!status_) return false;
    pendingTx_ += tx;
    return tx != 0;
  }

  template <class R, class To>
  WEFT_FN void write(To to, Shared from, u32 bytes, Site site) {
    impl::route<Engine::template kMulticasts<R>>(endpoints_, to, [&](Remote place, auto multimem) {
      if (admit(unitsIn(bytes), site)) engine_.template write<R, multimem.kIs>(place, from, bytes, site);
    });
    repeatable_ &= R::kIdempotent;
  }

  template <class R, class To>
  WEFT_FN void writeWord(To to, u64 value, Site site) {
    if (wordInFlight_ && word_ != value) (void)flush(site);
    impl::route<Engine::template kMulticasts<R>>(endpoints_, to, [&](Remote place, auto multimem) {
      if (!admit(1, site)) return;
      if (!wordInFlight_) engine_.setWord(word_ = value, site);
      wordInFlight_ = true;
      engine_.template writeWord<R, multimem.kIs>(place, value, site);
    });
    repeatable_ &= R::kIdempotent;
  }

  template <class R, class To>
  WEFT_FN void writeCounted(To to, u64 counter, Shared from, u32 bytes, Site site) {
    repeatable_ = false;
    if constexpr (Engine::kCounts) {
      if (endpoints_.has(kHardwareCounting)) {
        return impl::route<true>(endpoints_, to, [&](Remote place, auto multimem) {
          if (admit(unitsIn(bytes), site))
            engine_.template writeCounted<R, multimem.kIs>(place, counter, from, bytes, site);
        });
      }
    }
    write<R>(to, from, bytes, site);
    if (!flush(site)) return;
    if (Coop::rank() == 0) {
      fence<Proxy::kFabric, Proxy::kGeneric, Order::kRelease>(site);
      if constexpr (!WEFT_MAPPED) fence<Proxy::kFabric, Proxy::kFabric, Order::kRelease>(site);
    }
    if constexpr (kSame<To, Multicast>) {
      writeWord<Count>(Multicast(counter), bytes, site);
    } else {
      writeWord<Count>(endpoints_.beside(to, counter), bytes, site);
    }
  }

  // Gets each rank's share into `to` in turn, a unit a thread at a time, and reduces in registers.
  template <class R>
  WEFT_FN void emulatePullRed(Shared to, Multicast from, u32 bytes, Site site) {
    const u32 stride = Coop::size() * kUnitBytes, own = Coop::rank() * kUnitBytes;
    WEFT_NO_UNROLL
    for (u32 done = 0; done < bytes; done += stride) {
      const bool active = done + own < bytes;
      Unit sum{};
      WEFT_NO_UNROLL
      for (u32 first = endpoints_.multicastFirst(), rank = first; rank < endpoints_.multicastEnd(); ++rank) {
        if (rank != first) handOver(site);
        get(to + done, endpoints_.at(rank, from.offset() + done), lesser(bytes - done, stride), site);
        if (!flush(site)) return;
        if (!active) continue;
        const auto next = (to + done + own).template load<Unit>(site);
        sum = rank == first ? next : R::combineUnits(sum, next);
      }
      if (active) (to + done + own).store(sum, site);
    }
    handOver(site);
  }

  // Waits for the phase, and tells all of the group how it went.
  WEFT_FN bool endPhase(Site site) {
    const impl::Phase phase = engine_.complete(pendingTx_, watch_, site);
    pendingTx_ = 0;
    wordInFlight_ = false;
    if (Coop::all(phase.done && !phase.failed, site)) {
      repeatable_ = false;  // A retry would cover more than the phase that failed.
      return true;
    }
    const Shared told = memory_ + sizeof(u64);
    if (isElected<Coop>())
      told.store(Status{phase.done ? Status::kFailed : Status::kAbandoned, phase.report}, site);
    Coop::sync(site);
    status_ = told.load<Status>(site);
    return false;
  }

  // An abandoned wait has recorded its own fault.
  WEFT_FN void giveUp() {
    if (status_.outcome == Status::kFailed) watch_.fail(Fault::kFabric, status_.report);
  }

  Engine engine_;
  Shared memory_;
  Endpoints endpoints_;
  Watch watch_;
  u64 word_ = 0;
  u32 pendingTx_ = 0;
  Status status_{};
  bool repeatable_ = false;
  bool wordInFlight_ = false;
};

}  // namespace weft
