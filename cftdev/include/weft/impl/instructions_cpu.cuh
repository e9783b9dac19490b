// CFT's instructions on the cpu transport. instructions_fabric.cuh has the same functions.
#pragma once

#include "weft/impl/machine.h"
#include "weft/memory.cuh"
#include "weft/reduction.cuh"

namespace weft::isa {

using cpu::Phase;

template <class R>
constexpr bool kCanPull = true;

template <class R, bool kMultimem>
cpu::Operation operation(bool writes, Remote remote, Shared shared, u32 bytes, Shared barrier) {
  using Kind = cpu::Operation::Kind;
  constexpr bool kCopies = kSame<R, Copy>;
  const Kind kind = writes ? (kCopies ? Kind::kPut : Kind::kRed) : (kCopies ? Kind::kGet : Kind::kPullRed);
  const u64 offset = remote.handle() % (1ull << kEndpointShift);
  const auto endpoint = static_cast<u32>(remote.handle() >> kEndpointShift);
  cpu::Operation made{kind, endpoint, offset, shared.operand(), bytes, barrier.operand()};
  made.multimem = kMultimem;
  if constexpr (!kCopies) made.combine = R::combine;
  return made;
}

template <bool kMultimem>
void tryPut(Remote to, Shared from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation<Copy, kMultimem>(true, to, from, bytes, barrier), site);
}

template <bool kMultimem>
void tryPutMasked(Remote to, Shared from, u32 bytes, u16 mask, Shared barrier, Site site) {
  cpu::Operation put = operation<Copy, kMultimem>(true, to, from, bytes, barrier);
  put.mask = mask;
  cpu::machine->issue(put, site);
}

template <class R, bool kMultimem>
void tryRed(Remote to, Shared from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation<R, kMultimem>(true, to, from, bytes, barrier), site);
}

template <class R, bool kMultimem>
void tryRedCounted(Remote to, u64 counter, Shared from, u32 bytes, Shared barrier, Site site) {
  cpu::Operation write = operation<R, kMultimem>(true, to, from, bytes, barrier);
  write.counter = counter;
  cpu::machine->issue(write, site);
}

template <bool kMultimem>
void tryPutCounted(Remote to, u64 counter, Shared from, u32 bytes, Shared barrier, Site site) {
  tryRedCounted<Copy, kMultimem>(to, counter, from, bytes, barrier, site);
}

inline void tryGet(Shared to, Remote from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation<Copy, false>(false, from, to, bytes, barrier), site);
}

template <class R>
void tryPullRed(Shared to, Remote from, u32 bytes, Shared barrier, Site site) {
  cpu::machine->issue(operation<R, true>(false, from, to, bytes, barrier), site);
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
