// CFT's instructions, one function each. They need PTX 9.3 (CUDA 13.3).
#pragma once

#include "weft/memory.cuh"
#include "weft/reduction.cuh"

namespace weft::isa {

struct Phase {
  bool done;
  bool failed;
  u8 report;
};

// The 8-bit forms need a family or architecture target.
#ifdef __CUDA_ARCH_FAMILY_SPECIFIC__
template <class R>
constexpr bool kCanPull = true;
#else
template <class R>
constexpr bool kCanPull = sizeof(typename R::Element) > 1;
#endif

template <bool kMultimem>
struct Reach {
  static constexpr char kName[] = "";
};

template <>
struct Reach<true> {
  static constexpr char kName[] = ".multimem";
};

WEFT_FN u32 endpointOf(Remote place) { return static_cast<u32>(place.handle() >> kEndpointShift); }
WEFT_FN u64 offsetOf(Remote place) { return place.handle() % (1ull << kEndpointShift); }

// A write credits its barrier with a count per 16 bytes, and a read with one per byte.
#define WEFT_WRITE ".shared::cta.mbarrier::complete_tx::16B.mbarrier::report::fabric"
#define WEFT_READ ".shared::cta.mbarrier::complete_tx::bytes.mbarrier::report::fabric"
// The first six operands of every transfer.
#define WEFT_TRANSFER(multimem, remote, shared)                                                       \
  "C"(Reach<multimem>::kName), "r"(endpointOf(remote)), "l"(offsetOf(remote)), "r"(shared.operand()), \
      "r"(bytes), "r"(barrier.operand())

template <bool kMultimem>
WEFT_FN void tryPut(Remote to, Shared from, u32 bytes, Shared barrier, Site) {
  asm volatile("fabric.try_put.async%0" WEFT_WRITE
               ".relaxed.sys.b128 [%1, %2], [%3], %4, [%5];" ::WEFT_TRANSFER(kMultimem, to, from)
               : "memory");
}

template <bool kMultimem>
WEFT_FN void tryPutMasked(Remote to, Shared from, u32 bytes, u16 mask, Shared barrier, Site) {
  asm volatile("fabric.try_put.async%0" WEFT_WRITE
               ".cp_mask.relaxed.sys.b128 [%1, %2], [%3], %4, [%5], %6;" ::WEFT_TRANSFER(kMultimem, to, from),
               "h"(mask)
               : "memory");
}

template <bool kMultimem>
WEFT_FN void tryPutCounted(Remote to, u64 counter, Shared from, u32 bytes, Shared barrier, Site) {
  asm volatile(
      "fabric.try_put.async%0" WEFT_WRITE
      ".counted::bytes.relaxed.sys.b128 [%1, %2, %6], [%3], %4, [%5];" ::WEFT_TRANSFER(kMultimem, to, from),
      "l"(counter)
      : "memory");
}

template <class R, bool kMultimem>
WEFT_FN void tryRed(Remote to, Shared from, u32 bytes, Shared barrier, Site) {
  asm volatile("fabric.try_red.async%0" WEFT_WRITE
               ".relaxed.sys%6 [%1, %2], [%3], %4, [%5];" ::WEFT_TRANSFER(kMultimem, to, from),
               "C"(R::kRedName)
               : "memory");
}

template <class R, bool kMultimem>
WEFT_FN void tryRedCounted(Remote to, u64 counter, Shared from, u32 bytes, Shared barrier, Site) {
  asm volatile(
      "fabric.try_red.async%0" WEFT_WRITE
      ".counted::bytes.relaxed.sys%6 [%1, %2, %7], [%3], %4, [%5];" ::WEFT_TRANSFER(kMultimem, to, from),
      "C"(R::kRedName), "l"(counter)
      : "memory");
}

WEFT_FN void tryGet(Shared to, Remote from, u32 bytes, Shared barrier, Site) {
  asm volatile("fabric.try_get.async%0" WEFT_READ
               ".relaxed.sys.b128 [%3], [%1, %2], %4, [%5];" ::WEFT_TRANSFER(false, from, to)
               : "memory");
}

// All 32 lanes run it, with equal operands.
template <class R>
WEFT_FN void tryPullRed(Shared to, Remote from, u32 bytes, Shared barrier, Site) {
  asm volatile("fabric.try_pullred.async%0" WEFT_READ
               ".relaxed.sys%6.sync [%3], [%1, %2], %4, [%5], 0xffffffff;" ::WEFT_TRANSFER(true, from, to),
               "C"(R::kPullName)
               : "memory");
}

#undef WEFT_WRITE
#undef WEFT_READ
#undef WEFT_TRANSFER

WEFT_FN void submit(Site) { asm volatile("fabric.submit;" ::: "memory"); }
WEFT_FN void waitReads(Site) { asm volatile("fabric.wait.sync_restrict::reads;" ::: "memory"); }

WEFT_FN void barrierInit(Shared barrier, u32 arrivals, Site) {
  asm volatile("mbarrier.init.layout::v1.shared::cta.b64 [%0], %1;" ::"r"(barrier.operand()), "r"(arrivals)
               : "memory");
}

WEFT_FN void barrierArrive(Shared barrier, u32 expectedTx, Site) {
  asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.operand()),
               "r"(expectedTx)
               : "memory");
}

// The primary phase ends whether or not a transfer failed; the conditional one would spin on.
WEFT_FN Phase barrierTest(Shared barrier, u32 parity, Site) {
  u32 done, failed, report;
  asm volatile(
      "{ .reg .pred done, failed; .reg .b8 report;\n"
      "mbarrier.try_wait.parity.phase_type::primary.acquire.cta.shared::cta.b64 done|failed, report, [%3], "
      "%4;\n"
      "selp.u32 %0, 1, 0, done; selp.u32 %1, 1, 0, failed; cvt.u32.u8 %2, report; }"
      : "=r"(done), "=r"(failed), "=r"(report)
      : "r"(barrier.operand()), "r"(parity)
      : "memory");
  return {done != 0, failed != 0, static_cast<u8>(report)};
}

WEFT_FN void barrierRetire(Shared barrier, Site) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier.operand()) : "memory");
}

}  // namespace weft::isa
