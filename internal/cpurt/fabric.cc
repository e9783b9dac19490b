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

// An operation, at one of the endpoints that it reaches.
struct Transfer {
  Operation operation;
  u8* memory;
  u64* counter;
  // Whether this is the operation's first and its last endpoint.
  bool first, last;
  Site site;
};

u64 wordAt(const u8* at) {
  u64 word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

void put(const Operation& operation, u8* memory) {
  if (operation.mask != Operation::kWholeUnit) {
    for (u32 at = 0; at < operation.bytes; ++at) {
      if (operation.mask >> at % kUnitBytes & 1) memory[at] = operation.shared[at];
    }
    return;
  }
  for (u32 at = 0; at < operation.bytes; at += kUnitBytes) {
    Unit unit;
    std::memcpy(&unit, operation.shared + at, sizeof unit);
    storeUnit(memory + at, unit);
  }
}

void red(const Operation& operation, u8* memory) {
  for (u32 at = 0; at < operation.bytes; at += sizeof(u64)) {
    u64* const word = reinterpret_cast<u64*>(memory + at);
    u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(word, &seen, operation.combine(seen, wordAt(operation.shared + at)),
                                        true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }
}

// Rounds after every rank, which is as narrowly as the hardware may.
void pull(const Operation& operation, const u8* memory) {
  for (u32 at = 0; at < operation.bytes; at += sizeof(u64)) {
    const u64 word = operation.combine(wordAt(operation.shared + at), wordAt(memory + at));
    std::memcpy(operation.shared + at, &word, sizeof word);
  }
}

// Returns what the operation credits its barrier with.
u32 carryOut(const Transfer& transfer) {
  const Operation& operation = transfer.operation;
  if (operation.kind == Operation::Kind::kGet || operation.kind == Operation::Kind::kPullRed) {
    transfer.first ? void(std::memcpy(operation.shared, transfer.memory, operation.bytes))
                   : pull(operation, transfer.memory);
    return operation.bytes;
  }
  operation.kind == Operation::Kind::kPut ? put(operation, transfer.memory) : red(operation, transfer.memory);
  if (transfer.counter) __atomic_fetch_add(transfer.counter, operation.bytes, __ATOMIC_RELEASE);
  return operation.bytes / kUnitBytes;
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
    const bool counted = operation.counter != Operation::kNoCounter;
    if (counted && operation.counter % kCounterAlignment != 0)
      fault(site, "a counter must be aligned to 256 bytes");
    const u32 members = endpoints_->members(operation.endpoint);
    if (operation.multimem != (members != 0)) {
      fault(site, "multimem forms take a multicast endpoint, and the others a unicast one");
    }
    if (operation.kind == Operation::Kind::kPullRed && thread % kWarpThreads != 0) return;

    const u32 first = operation.endpoint - members, last = operation.endpoint - operation.multimem;
    for (u32 endpoint = first; endpoint <= last; ++endpoint) {
      u8* const memory = bound(endpoint, operation.offset, operation.bytes, site);
      u8* const counter = counted ? bound(endpoint, operation.counter, sizeof(u64), site) : nullptr;
      unsubmitted_[fiberIndex()].push_back(
          {operation, memory, reinterpret_cast<u64*>(counter), endpoint == first, endpoint == last, site});
    }
  }

  void submit(Site) override {
    auto& transfers = unsubmitted_[fiberIndex()];
    for (const Transfer& transfer : transfers) {
      const u32 tx = carryOut(transfer);
      if (!transfer.last) continue;
      Barrier& barrier = barrierAt(transfer.operation.barrier, transfer.site);
      count(barrier, -static_cast<i32>(tx), transfer.site);
      barrier.advanceIfDone();
    }
    transfers.clear();
  }

  void fence(Proxy, Proxy, Order, Site) override { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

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
