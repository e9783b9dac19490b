// CFT's instructions over this process's memory. An operation waits until its thread submits it.
#include <new>

#include "cpurt.h"
#include "instructions.h"

namespace weft::cpu {
namespace {

// An operation, at one of the endpoints that it reaches.
struct Transfer {
  Operation operation;
  u8* memory;
  u64* counter;
  // Whether this is the operation's first and its last endpoint.
  bool first, last;
  Site site;

  void carryOut() const {
    if (fetches(operation)) return fetch(operation, operation.shared, memory, operation.bytes, first);
    deliver(operation, memory, operation.shared, operation.bytes);
    if (counter) __atomic_fetch_add(counter, operation.bytes, __ATOMIC_RELEASE);
  }
};

class Fabric final : public Unchecked {
 public:
  explicit Fabric(const Launch& launch) : Unchecked(launch), unsubmitted_(launch.ctas * launch.threads) {}

  void issue(const Operation& operation, Site site) override {
    const auto [first, last] = validate(operation, site);
    if (operation.kind == Operation::Kind::kPullRed && thread % kWarpThreads != 0) return;
    for (u32 endpoint = first; endpoint <= last; ++endpoint) {
      u8* const memory = bound(endpoint, operation.offset, operation.bytes, site).memory;
      u64* const counter = reinterpret_cast<u64*>(counterOf(operation, endpoint, site).memory);
      unsubmitted_[fiberIndex()].push_back(
          {operation, memory, counter, endpoint == first, endpoint == last, site});
    }
  }

  void submit(Site) override {
    auto& transfers = unsubmitted_[fiberIndex()];
    for (const Transfer& transfer : transfers) {
      transfer.carryOut();
      if (!transfer.last) continue;
      Barrier& barrier = barrierAt(transfer.operation.barrier, transfer.site);
      limit(barrier.tx -= txOf(transfer.operation), transfer.site);
      barrier.advanceIfDone();
    }
    transfers.clear();
  }

  void fence(Proxy, Proxy, Order, Site) override { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

 private:
  void threadEnded() override {
    const auto& transfers = unsubmitted_[fiberIndex()];
    if (!transfers.empty())
      fault(rule::kMissingSubmit, transfers[0].site, "the thread ended without submitting this transfer");
  }

  std::vector<std::vector<Transfer>> unsubmitted_;
};

}  // namespace

std::string describe(const Violation& fault) {
  const Actor& at = fault.actor;
  if (!at.site.file) return fault.detail;
  return "CTA " + std::to_string(at.cta) + ", thread " + std::to_string(at.thread) + ", " +
         baseName(at.site.file) + ":" + std::to_string(at.site.line) + ": " + fault.detail;
}

}  // namespace weft::cpu

size_t weft_cpu_run(struct weft_cpu_launch launch, const uint8_t* args, size_t argBytes, uint8_t* fault,
                    size_t faultBytes) {
  using namespace weft::cpu;
  std::string text;
  try {
    text = describe(Fabric(Launch(launch, args, argBytes)).run());
  } catch (const std::bad_alloc&) {
    text = "out of memory";
  }
  return text.copy(reinterpret_cast<char*>(fault), faultBytes);
}
