// Keeps a kernel from running on what a failed call left, whichever communicator that call belonged to.
//
// A rank's launches are numbered as they run, and the host counts them alike. For each rank whose launches
// some of this one's follow, the host lists the latest of those. The first launch of a rank to fail publishes
// its number, and raises the device's count of failures. A kernel reads its list only if that count has
// moved.
#pragma once

#include "weft/fence.cuh"
#include "weft/memory.cuh"

namespace weft::impl {

struct RankState {
  // Offsets in the rank's words. Go's device.RankState has the same bytes.
  static constexpr u64 kErrorAt = 0, kStoppedAt = 8, kNextCallAt = 16, kTicketsAt = 24, kFailuresSeenAt = 32,
                       kFailedLaunchAt = 40, kPageAt = 48;
  // Set in the stop word once the rank has closed, if the caller's own graphs may still hold its calls.
  static constexpr u64 kRetired = 1 << 8;

  u64 words;
  // The device's count of failed ranks, with that of retired ranks' launches in its upper half. The address
  // of a pinned copy of that half follows it.
  u64 failures;

  // What a launch reads as it begins. The loads are in flight together.
  struct Snapshot {
    u64 error, stopped, failures, failuresSeen;
  };

  WEFT_FN Snapshot read() const {
    return {at(kErrorAt).poll(), at(kStoppedAt).poll(), Local(failures).poll(), at(kFailuresSeenAt).poll()};
  }

  // One thread of each CTA calls it, in a launch that takes no call number. A launch adds kTicket in all.
  WEFT_FN void takeTicket() const { at(kTicketsAt).add(Cta::index() == 0 ? kTicket + 1 - Cta::count() : 1); }

  // Whether the launch follows a failed call, or may follow a retired rank's.
  WEFT_FN bool followsFailure(const Snapshot& now) const {
    if (now.failures == now.failuresSeen) return false;
    if ((now.failures ^ now.failuresSeen) >> kRetiredShift) return true;
    fenceWithHost<Order::kAcquire>();
    WEFT_NO_UNROLL
    for (u64 entry = (page() + kFirstEntryAt).poll(); entry != 0; entry = Local(entry).poll()) {
      const u64 failed = Local(Local(entry + kWatchedAt).poll()).poll();
      if (failed != 0 && failed <= Local(entry + kLatestAt).poll()) return true;
    }
    at(kFailuresSeenAt).post(now.failures);
    return false;
  }

  // The number of the latest collective, as a launch that is none sees it.
  WEFT_FN u64 lastCall() const { return at(kNextCallAt).poll() - 1; }

  // Due before the end of a launch that leaves work undone. `call` is the latest collective to begin.
  WEFT_FN void publishFailure(u64 call) const {
    publishFailureFrom(call + (at(kTicketsAt).poll() + kTicket - 1) / kTicket);
  }

  WEFT_FN void publishFailureFrom(u64 launch) const {
    if (launch == 0) launch = 1;
    if (at(kFailedLaunchAt).compareSwap(0, launch) != 0) return;
    page().post(launch);
    (page() + kHoldsAt).store(~0u);
    fenceWithHost<Order::kRelease>();
    Local(failures).fetchAdd(1);
  }

  // Whether the host wants a failed call's kernel not to end yet, which keeps its stream from going on.
  WEFT_FN bool holdsFailedCalls() const { return (page() + kKernelsHoldAt).poll() != 0; }
  WEFT_FN void publishHold() const { (page() + kKernelHeldAt).post(1); }

  // For a launch that finds its rank failed or stopped.
  WEFT_FN void skip(const Snapshot& now, u64 call) const {
    publishFailure(call);
    if (!(now.stopped & kRetired) || Cta::index() != 0) return;
    const u64 earlier = Local(failures).fetchAdd(1ull << kRetiredShift) >> kRetiredShift;
    Local(Local(failures + sizeof(u64)).poll()).post(earlier + 1);
  }

 private:
  static constexpr u64 kTicket = 1 << 16;
  static constexpr u32 kRetiredShift = 32;
  // The rank's pinned page starts with the number of its first failed launch. An entry of its list starts
  // with the address of the next, and watches the page of another rank.
  static constexpr u64 kFirstEntryAt = 8, kWatchedAt = 8, kLatestAt = 16;
  // Half of a word of the page that streams may wait on. The host writes the other half.
  static constexpr u64 kHoldsAt = 20;
  static constexpr u64 kKernelsHoldAt = 24, kKernelHeldAt = 32;

  // The host stores an entry and then loads the watched page, and kernels do the reverse. One side must see
  // the other.
  template <Order kOrder>
  WEFT_FN static void fenceWithHost() {
#if WEFT_CPU
    fence<Proxy::kGeneric, Proxy::kGeneric, kOrder>();
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#else
    isa::fenceSequential();
#endif
  }

  WEFT_FN Local at(u64 offset) const { return Local(words + offset); }
  WEFT_FN Local page() const { return Local(at(kPageAt).poll()); }
};

}  // namespace weft::impl
