// CFT's instructions on the cpu transport, one function each.
#pragma once

#include "weft/impl/machine.h"
#include "weft/memory.cuh"

namespace weft::isa {

using cpu::Phase;

inline cpu::Operation operation(cpu::Operation::Kind kind, Remote remote, Shared shared, u32 bytes,
                                Shared barrier) {
  const u64 offset = remote.handle() & ((1ull << cpu::kEndpointShift) - 1);
  const auto endpoint = static_cast<u32>(remote.handle() >> cpu::kEndpointShift);
  return {kind, endpoint, offset, shared.operand(), bytes, barrier.operand()};
}

inline void tryPut(Remote to, Shared from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation(cpu::Operation::Kind::kPut, to, from, bytes, barrier), site);
}

inline void tryPutMasked(Remote to, Shared from, u32 bytes, u16 mask, Shared barrier, Site site) {
  cpu::Operation put = operation(cpu::Operation::Kind::kPut, to, from, bytes, barrier);
  put.mask = mask;
  cpu::machine->issue(put, site);
}

inline void tryPutCounted(Remote to, u64 counter, Shared from, u32 bytes, Shared barrier, Site site) {
  cpu::Operation put = operation(cpu::Operation::Kind::kPut, to, from, bytes, barrier);
  put.counter = counter;
  cpu::machine->issue(put, site);
}

inline void tryGet(Shared to, Remote from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation(cpu::Operation::Kind::kGet, from, to, bytes, barrier), site);
}

inline void submit(Site site) { cpu::machine->submit(site); }
inline void waitReads(Site site) { cpu::machine->waitReads(site); }

inline void barrierInit(Shared barrier, u32 arrivals, Site site) {
  cpu::machine->barrierInit(barrier.operand(), arrivals, site);
}

inline void barrierArrive(Shared barrier, u32 expectedTx, Site site) {
  cpu::machine->barrierArrive(barrier.operand(), expectedTx, site);
}

inline Phase barrierTest(Shared barrier, u32 parity, Site site) {
  return cpu::machine->barrierTest(barrier.operand(), parity, site);
}

inline void barrierRetire(Shared barrier, Site site) { cpu::machine->barrierRetire(barrier.operand(), site); }

}  // namespace weft::isa
