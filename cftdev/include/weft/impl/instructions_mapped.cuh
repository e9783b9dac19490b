// The instructions that stand in for CFT's over peer-mapped memory, one function each.
#pragma once

#include "weft/memory.cuh"
#include "weft/reduction.cuh"

namespace weft::isa {

// A Remote's handle is the address at which the peer's memory is mapped.
WEFT_FN Local mapped(Remote remote) { return Local(remote.handle()); }

// Unlike a plain or bulk store, this one cannot tear on NVLink, nor within a half on PCIe.
WEFT_FN void storeWholeIf(bool wanted, Remote to, const Unit& packet) {
  const Unit unit = impl::encodePacket(packet);
  asm volatile(
      "{ .reg .pred wanted; .reg .b128 whole; .reg .b64 low, high; setp.ne.u32 wanted, %5, 0;\n"
      "mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 whole, {low, high};\n"
      "@wanted st.relaxed.sys.global.b128 [%0], whole; }" ::"l"(to.handle()),
      "r"(unit.words[0]), "r"(unit.words[1]), "r"(unit.words[2]), "r"(unit.words[3]), "r"(u32{wanted})
      : "memory");
}

WEFT_FN void storeWord(Remote to, u64 value) { mapped(to).post(value); }

// Word is u32 or u64, and holds whole elements. Bulk reds are not used: before PTX 9.3 they are atomic
// only among one GPU's threads.
template <class R, class Word>
WEFT_FN void red(Remote to, Word value) {
  if constexpr (sizeof(Word) == 4) {
    asm volatile("red.relaxed.sys.global%0 [%1], %2;" ::"C"(R::kWordName), "l"(to.handle()), "r"(value)
                 : "memory");
  } else {
    asm volatile("red.relaxed.sys.global%0 [%1], %2;" ::"C"(R::kWordName), "l"(to.handle()), "l"(value)
                 : "memory");
  }
}

WEFT_FN u32 compareSwap(Remote at, u32 expected, u32 desired) {
  u32 earlier;
  asm volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(earlier)
               : "l"(at.handle()), "r"(expected), "r"(desired)
               : "memory");
  return earlier;
}

// The rest need sm_90.

template <class T>
WEFT_FN void redAddPair(Remote to, u32 pair) {
  if constexpr (kSame<T, Half>) {
    asm volatile("red.relaxed.sys.global.add.noftz.f16x2 [%0], %1;" ::"l"(to.handle()), "r"(pair) : "memory");
  } else {
    asm volatile("red.relaxed.sys.global.add.noftz.bf16x2 [%0], %1;" ::"l"(to.handle()), "r"(pair)
                 : "memory");
  }
}

// Each element is atomic. For float it flushes subnormals.
template <class T>
WEFT_FN void redAddUnit(Remote to, const Unit& unit) {
  static constexpr char kFloat[] = ".v4.f32", kHalf[] = ".noftz.v4.f16x2", kBFloat[] = ".noftz.v4.bf16x2";
  asm volatile("red.relaxed.sys.global.add%0 [%1], {%2, %3, %4, %5};" ::"C"(kSame<T, float>  ? kFloat
                                                                            : kSame<T, Half> ? kHalf
                                                                                             : kBFloat),
               "l"(to.handle()), "r"(unit.words[0]), "r"(unit.words[1]), "r"(unit.words[2]),
               "r"(unit.words[3])
               : "memory");
}

WEFT_FN void multimemStore(Remote to, const Unit& unit) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to.handle()),
               "r"(unit.words[0]), "r"(unit.words[1]), "r"(unit.words[2]), "r"(unit.words[3])
               : "memory");
}

WEFT_FN void multimemStoreWord(Remote to, u64 value) {
  asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(to.handle()), "l"(value) : "memory");
}

template <class R, class Word>
WEFT_FN void multimemRed(Remote to, Word value) {
  if constexpr (sizeof(Word) == 4) {
    asm volatile("multimem.red.relaxed.sys.global%0 [%1], %2;" ::"C"(R::kWordName), "l"(to.handle()),
                 "r"(value)
                 : "memory");
  } else {
    asm volatile("multimem.red.relaxed.sys.global%0 [%1], %2;" ::"C"(R::kWordName), "l"(to.handle()),
                 "l"(value)
                 : "memory");
  }
}

template <class R, class Word>
WEFT_FN Word multimemLoadReduce(Remote from) {
  Word value;
  if constexpr (sizeof(Word) == 4) {
    asm volatile("multimem.ld_reduce.relaxed.sys.global%1 %0, [%2];"
                 : "=r"(value)
                 : "C"(R::kWordName), "l"(from.handle())
                 : "memory");
  } else {
    asm volatile("multimem.ld_reduce.relaxed.sys.global%1 %0, [%2];"
                 : "=l"(value)
                 : "C"(R::kWordName), "l"(from.handle())
                 : "memory");
  }
  return value;
}

// The sum of floats. The switch adds the narrow ones in float32, and rounds once.
template <class T>
WEFT_FN Unit multimemLoadSum(Remote from) {
  static constexpr char kFloat[] = ".v4.f32", kHalf[] = ".acc::f32.v4.f16x2",
                        kBFloat[] = ".acc::f32.v4.bf16x2";
  Unit unit;
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add%4 {%0, %1, %2, %3}, [%5];"
               : "=r"(unit.words[0]), "=r"(unit.words[1]), "=r"(unit.words[2]), "=r"(unit.words[3])
               : "C"(kSame<T, float>  ? kFloat
                     : kSame<T, Half> ? kHalf
                                      : kBFloat),
                 "l"(from.handle())
               : "memory");
  return unit;
}

WEFT_FN void fenceAsync() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Orders accesses through a multicast address against those through a unicast one.
WEFT_FN void fenceAliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

WEFT_FN void bulkStore(Remote to, Shared from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to.handle()),
               "r"(from.operand()), "r"(bytes)
               : "memory");
}

WEFT_FN void bulkLoad(Shared to, Remote from, u32 bytes, Shared barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          to.operand()),
      "l"(from.handle()), "r"(bytes), "r"(barrier.operand())
      : "memory");
}

WEFT_FN void bulkCommit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
WEFT_FN void bulkWaitReads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
WEFT_FN void bulkWait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

WEFT_FN void barrierInit(Shared barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier.operand()), "r"(arrivals) : "memory");
}

WEFT_FN void barrierArrive(Shared barrier, u32 expectedTx) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.operand()),
               "r"(expectedTx)
               : "memory");
}

WEFT_FN bool barrierTest(Shared barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred done;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(done)
      : "r"(barrier.operand()), "r"(parity)
      : "memory");
  return done;
}

WEFT_FN void barrierRetire(Shared barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier.operand()) : "memory");
}

}  // namespace weft::isa
