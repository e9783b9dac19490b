// CFT's instructions over this process's memory. An operation waits until its thread submits it.
#include <algorithm>
#include <cstring>
#include <new>

#include "cpurt.h"
#include "endpoints.h"
#include "scheduler.h"

namespace weft::cpu {
namespace {

constexpr i32 kMaxTx = (1 << 20) - 1;
constexpr u32 kMaxArrivals = 511;
constexpr u32 kCounterAlignment = 256;

// The eight bytes of an mbarrier.
struct Barrier {
  i32 tx;
  u32 arrivals : 9;
  u32 awaited : 9;
  u32 phase : 1;

  void advanceIfDone() {
    if (awaited != 0 || tx != 0) return;
    awaited = arrivals;
    phase ^= 1;
  }
};
static_assert(sizeof(Barrier) == 8);

struct Transfer {
  Operation operation;
  u8* memory;
  u64* counter;
  Site site;
};

void put(const Transfer& transfer) {
  const Operation& operation = transfer.operation;
  if (operation.mask != Operation::kWholeUnit) {
    for (u32 at = 0; at < operation.bytes; ++at) {
      if (operation.mask >> at % kUnitBytes & 1) transfer.memory[at] = operation.shared[at];
    }
    return;
  }
  for (u32 at = 0; at < operation.bytes; at += kUnitBytes) {
    Unit unit;
    std::memcpy(&unit, operation.shared + at, sizeof unit);
    storeUnit(transfer.memory + at, unit);
  }
  if (transfer.counter) __atomic_fetch_add(transfer.counter, operation.bytes, __ATOMIC_RELEASE);
}

class Fabric final : public Scheduler {
 public:
  explicit Fabric(const Launch& launch)
      : Scheduler(launch),
        endpoints_(EndpointTable::snapshot()),
        unsubmitted_(launch.ctas * launch.threads) {}

  void issue(const Operation& operation, Site site) override {
    if ((operation.offset | operation.bytes | (operation.shared - shared)) % kUnitBytes != 0) {
      fault(site, "a transfer's size and addresses must be multiples of 16");
    }
    if (!inShared(operation.shared, operation.bytes))
      fault(site, "a transfer leaves the CTA's shared memory");
    barrierAt(operation.barrier, site);
    Transfer transfer{operation, bound(operation.endpoint, operation.offset, operation.bytes, site), nullptr,
                      site};
    if (operation.counter != Operation::kNoCounter) {
      if (operation.counter % kCounterAlignment != 0) fault(site, "a counter must be aligned to 256 bytes");
      transfer.counter =
          reinterpret_cast<u64*>(bound(operation.endpoint, operation.counter, sizeof(u64), site));
    }
    unsubmitted_[fiberIndex()].push_back(transfer);
  }

  void submit(Site) override {
    auto& transfers = unsubmitted_[fiberIndex()];
    for (const Transfer& transfer : transfers) {
      const Operation& operation = transfer.operation;
      const bool gets = operation.kind == Operation::Kind::kGet;
      if (gets) {
        std::memcpy(operation.shared, transfer.memory, operation.bytes);
      } else {
        put(transfer);
      }
      Barrier& barrier = barrierAt(operation.barrier, transfer.site);
      count(barrier, -static_cast<i32>(gets ? operation.bytes : operation.bytes / kUnitBytes), transfer.site);
      barrier.advanceIfDone();
    }
    transfers.clear();
  }

  // Submitted operations have already run.
  void waitReads(Site) override {}

  void barrierInit(u8* at, u32 arrivals, Site site) override {
    if (arrivals < 1 || arrivals > kMaxArrivals)
      fault(site, "a barrier takes 1 to 511 arrivals, not %u", arrivals);
    barrierAt(at, site) = {0, arrivals, arrivals, 0};
  }

  void barrierArrive(u8* at, u32 expectedTx, Site site) override {
    Barrier& barrier = barrierAt(at, site);
    if (barrier.awaited == 0) fault(site, "a barrier got more arrivals than it takes");
    count(barrier, static_cast<i32>(expectedTx), site);
    --barrier.awaited;
    barrier.advanceIfDone();
  }

  Phase barrierTest(u8* at, u32 parity, Site site) override {
    return {barrierAt(at, site).phase != parity, false, 0};
  }

  void barrierRetire(u8* at, Site site) override { barrierAt(at, site) = {}; }

 private:
  void threadEnded() override {
    const auto& transfers = unsubmitted_[fiberIndex()];
    if (!transfers.empty())
      fault(transfers.front().site, "the thread ended without submitting this transfer");
  }

  u8* bound(u32 endpoint, u64 offset, u64 bytes, Site site) {
    u8* const memory = endpoints_->find(endpoint, offset, bytes);
    if (!memory)
      fault(site, "%llu bytes at offset %llu of endpoint %u are not bound", bytes, offset, endpoint);
    return memory;
  }

  Barrier& barrierAt(u8* at, Site site) {
    if (!inShared(at, sizeof(Barrier)) || (at - shared) % sizeof(Barrier) != 0) {
      fault(site, "a barrier must be 8 aligned bytes of the CTA's shared memory");
    }
    return *reinterpret_cast<Barrier*>(at);
  }

  void count(Barrier& barrier, i32 tx, Site site) {
    barrier.tx += tx;
    if (barrier.tx > kMaxTx || barrier.tx < -kMaxTx)
      fault(site, "too many bytes in flight in one barrier phase");
  }

  std::shared_ptr<const EndpointTable> endpoints_;
  std::vector<std::vector<Transfer>> unsubmitted_;
};

}  // namespace
}  // namespace weft::cpu

size_t weft_cpu_run(void* entry, uint32_t ctas, uint32_t threads, uint32_t sharedBytes, const uint8_t* args,
                    size_t argBytes, uint8_t* fault, size_t faultBytes) {
  using namespace weft;
  std::string text;
  try {
    std::vector<Unit> alignedArgs(unitsIn(argBytes));
    std::copy_n(args, argBytes, reinterpret_cast<u8*>(alignedArgs.data()));
    text = cpu::Fabric({reinterpret_cast<cpu::Entry>(entry), ctas, threads, sharedBytes, alignedArgs.data()})
               .run();
  } catch (const std::bad_alloc&) {
    text = "out of memory";
  }
  return text.copy(reinterpret_cast<char*>(fault), faultBytes);
}
