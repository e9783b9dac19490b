// Transfers between a warp's registers and endpoints.
//
// CFT reaches only shared memory, so a Port stages blocks there and drives a Queue. One per warp
// keeps a CTA busy although a submit blocks. On mapped it can skip the staging; callers cannot tell.
// Every lane makes every call.
//
//   Port(memory, watch)                 memory: kPortBytes of shared memory, the port's until close()
//   fetch(block, bay, from, units)      starts a read; blocks fetched together take different bays
//   land()                              waits for the reads
//   take(block, bay, units)             after land(): the block now holds the data
//   stage(block, units)                 before a block is sent, to any number of places
//   send(to, block, units)
//   sendBytes(to, block, bytes)         writes nothing past `bytes`
//   sendCounted(to, counter, block, units)
//   stagePackets, sendPackets           as stage and send, but each unit arrives whole
//   scatterPackets(count, to, packet)   sends packet(i) to to(i) for each i below count; any lane may ask
//   flush()                             waits for the sends
//   close()
//
// Counted sends from all of a CTA's warps are flushed and, after a CTA sync, settled by one thread:
// openCounts(), then settleCount(counter, bytes) with the total for each counter. Where the hardware
// counts, these do nothing.
#pragma once

#include "weft/block.cuh"
#include "weft/fence.cuh"
#include "weft/queue.cuh"

namespace weft {

// The depths of the blocks fetched together, or of one that is sent, add up to at most this.
constexpr u32 kPortDepth = 8;
constexpr u32 kPortBytes = WEFT_STAGED ? Block<kPortDepth>::kBytes + 128 : 0;

#if WEFT_STAGED

class BasicPort {
 public:
  WEFT_FN BasicPort(Shared memory, const Watch& watch)
      : staging_(memory), queue_(memory + Block<kPortDepth>::kBytes, watch) {}

  template <u32 kDepth>
  WEFT_FN void fetch(Block<kDepth>&, u32 bay, Remote from, u32 units) {
    if (!fetching_) {
      reclaim();
      queue_.handOver();
      fetching_ = true;
    }
    queue_.get(staging_ + bay * Block<kDepth>::kBytes, from, units * kUnitBytes);
  }

  [[nodiscard]] WEFT_FN bool land() {
    if (!fetching_) return true;
    fetching_ = false;
    return flush();
  }

  template <u32 kDepth>
  WEFT_FN void take(Block<kDepth>& block, u32 bay, u32 units) {
    block.load(staging_ + bay * Block<kDepth>::kBytes, units);
  }

  // A lane overwrites only units that it has itself taken, so no sync is due after take().
  template <u32 kDepth>
  WEFT_FN void stage(const Block<kDepth>& block, u32 units) {
    reclaim();
    block.store(staging_, units);
    queue_.handOver();
    sending_ = true;
  }

  template <u32 kDepth>
  WEFT_FN void send(Remote to, const Block<kDepth>&, u32 units) {
    queue_.put(to, staging_, units * kUnitBytes);
  }

  template <u32 kDepth>
  WEFT_FN void sendBytes(Remote to, const Block<kDepth>&, u32 bytes) {
    const u32 tail = bytes % kUnitBytes;
    const u32 whole = bytes - tail;
    queue_.put(to, staging_, whole);
    if (tail != 0) queue_.putMasked(to + whole, staging_ + whole, static_cast<u16>((1u << tail) - 1));
  }

  [[nodiscard]] WEFT_FN bool flush() {
    sending_ = false;
    return queue_.flush();
  }

  [[nodiscard]] WEFT_FN bool close() { return queue_.close(); }

 protected:
  Shared staging_;
  Queue<Warp> queue_;

 private:
  WEFT_FN void reclaim() {
    if (sending_) queue_.flushShared();
    sending_ = false;
  }

  bool fetching_ = false;
  bool sending_ = false;
};

#else

class BasicPort {
 public:
  WEFT_FN BasicPort(Shared, const Watch&) {}

  template <u32 kDepth>
  WEFT_FN void fetch(Block<kDepth>& block, u32, Remote from, u32 units) {
    block.load(isa::mapped(from), units);
  }

  [[nodiscard]] WEFT_FN bool land() { return true; }

  template <u32 kDepth>
  WEFT_FN void take(Block<kDepth>&, u32, u32) {}

  template <u32 kDepth>
  WEFT_FN void stage(const Block<kDepth>&, u32) {}

  template <u32 kDepth>
  WEFT_FN void send(Remote to, const Block<kDepth>& block, u32 units) {
    block.store(isa::mapped(to), units);
  }

  template <u32 kDepth>
  WEFT_FN void sendBytes(Remote to, const Block<kDepth>& block, u32 bytes) {
    block.storeBytes(isa::mapped(to), bytes);
  }

  // The release fence that must follow a flush is what waits for plain stores.
  [[nodiscard]] WEFT_FN bool flush() { return true; }
  [[nodiscard]] WEFT_FN bool close() { return true; }
};

#endif

class Port : public BasicPort {
 public:
  using BasicPort::BasicPort;

#if WEFT_MAPPED
  template <u32 kDepth>
  WEFT_FN void sendCounted(Remote to, u64, const Block<kDepth>& block, u32 units) {
    send(to, block, units);
  }

  WEFT_FN static void openCounts() { releaseTransfers(); }
  WEFT_FN static void settleCount(Remote counter, u32 bytes) { isa::addToCounter(counter, bytes); }

  // A bulk copy may tear a unit, so packets always leave from registers.
  WEFT_FN void stagePackets(const Block<1>&, u32) {}

  WEFT_FN void sendPackets(Remote to, const Block<1>& block, u32 units) {
    isa::storeWholeIf(Warp::rank() < units, to + Warp::rank() * kUnitBytes, block.slots[0]);
  }

  template <class To, class Packet>
  WEFT_FN void scatterPackets(u32 count, To to, Packet packet) {
    WEFT_NO_UNROLL
    for (u32 i = Warp::rank(); i < count; i += kWarpThreads) isa::storeWholeIf(true, to(i), packet(i));
  }
#else
  template <u32 kDepth>
  WEFT_FN void sendCounted(Remote to, u64 counter, const Block<kDepth>&, u32 units) {
    queue_.putCounted(to, counter, staging_, units * kUnitBytes);
  }

  WEFT_FN static void openCounts() {}
  WEFT_FN static void settleCount(Remote, u32) {}

  WEFT_FN void stagePackets(const Block<1>& block, u32 units) { stage(block, units); }
  WEFT_FN void sendPackets(Remote to, const Block<1>& block, u32 units) { send(to, block, units); }

  template <class To, class Packet>
  WEFT_FN void scatterPackets(u32 count, To to, Packet packet) {
    for (u32 first = 0; first < count; first += Block<1>::kUnits) {
      const u32 units = lesser(count - first, Block<1>::kUnits);
      Block<1> block;
      block.eachUnit(units, [&](u32 slot, u32 unit) { block.slots[slot] = packet(first + unit); });
      stage(block, units);
      for (u32 unit = 0; unit < units; ++unit)
        queue_.put(to(first + unit), staging_ + unit * kUnitBytes, kUnitBytes);
    }
  }
#endif
};

}  // namespace weft
