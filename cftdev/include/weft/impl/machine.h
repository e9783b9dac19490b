// What a kernel's host build asks of the runtime under it: threads, and CFT's instructions.
#pragma once

#include "weft/base.cuh"

namespace weft::cpu {

enum class Scope { kWarp, kCta };

enum class Access {
  kLoad,
  kStore,
  kLoadShared,
  kStoreShared,
  kPoll,        // of a flag or counter, which may be overwritten unread
  kPollPacket,  // of data that carries its own flag
  kPost,
  kAtomic,
};

// One fabric.try_* instruction. Every lane of a warp issues a kPullRed, and it happens once.
struct Operation {
  enum class Kind { kPut, kRed, kGet, kPullRed };
  static constexpr u64 kNoCounter = ~0ull;
  static constexpr u16 kWholeUnit = 0xffff;

  Kind kind;
  u32 endpoint;
  u64 offset;
  u8* shared;
  u32 bytes;
  u8* barrier;
  u64 counter = kNoCounter;
  u16 mask = kWholeUnit;
  bool multimem = false;
  // For kRed and kPullRed: reduces the elements of one 64-bit word into another's.
  u64 (*combine)(u64, u64) = nullptr;
};

struct Phase {
  bool done;
  bool failed;
  u8 report;
};

// A Machine runs one grid. Its fields describe the thread that is running now.
class Machine {
 public:
  u32 thread = 0;
  u32 threads = 0;
  u32 cta = 0;
  u32 ctas = 0;
  u64 grid = 0;
  u8* shared = nullptr;
  // Whether observe() wants to hear of every access.
  bool checking = false;
  // What WEFT_SPLIT_PACKETS is to a GPU build.
  bool splitsPackets = false;
  // The kernel's copy of the variable `machine`. A shared object has its own.
  Machine** current = nullptr;

  // Waits for the warp or CTA, and tells whether all of its threads voted true.
  virtual bool sync(Scope, bool vote, Site) = 0;
  // Waits for the warp, and returns what one of its lanes passed. It orders no memory.
  virtual u32 shuffle(u32 value, u32 lane, Site) = 0;
  // Lets other threads run. fruitless says that the caller has polled in vain since its last pause.
  virtual void pause(bool fruitless) = 0;
  virtual u64 nanoseconds() = 0;

  // Moves whole units between a thread's registers and memory, unobserved. stream, unless null, is the
  // end that is being walked through.
  virtual void copy(u8* to, const u8* from, u32 bytes, const u8* stream) = 0;

  // Comes just before the access.
  virtual void observe(Access, const u8*, u32, Site) {}
  virtual void fence(Proxy earlier, Proxy later, Order, Site) = 0;
  virtual void fenceShared(Site) {}
  // Stops the grid for a rule that the header itself can check.
  virtual void reject(const char* rule, Site) = 0;
  // Stops it for using what its reservation did not ask for.
  virtual void rejectUnasked(const char* text, Site) = 0;

  virtual void issue(const Operation&, Site) = 0;
  virtual void submit(Site) = 0;
  virtual void waitReads(Site) = 0;

  virtual void barrierInit(u8* barrier, u32 arrivals, Site) = 0;
  virtual void barrierArrive(u8* barrier, u32 expectedTx, Site) = 0;
  virtual Phase barrierTest(u8* barrier, u32 parity, Site) = 0;
  virtual void barrierRetire(u8* barrier, Site) = 0;

 protected:
  ~Machine() = default;
};

// Set by each kernel's entry point. All of a grid's fibers stay on the thread that launched it.
inline thread_local Machine* machine = nullptr;

inline void observe(Access access, const void* at, u32 bytes, Site site) {
  if (__builtin_expect(machine->checking, false))
    machine->observe(access, static_cast<const u8*>(at), bytes, site);
}

using Entry = void (*)(Machine*, const void* args);

// A unit is read and written whole, as on a GPU: kernels keep a flag in either half.
#if defined(__x86_64__)
using UnitRegister = u64 __attribute__((vector_size(kUnitBytes), may_alias));

inline void storeUnit(u8* at, const Unit& unit) {
  *reinterpret_cast<volatile UnitRegister*>(at) = bitCast<UnitRegister>(unit);
}

inline Unit loadUnit(const u8* at) {
  const UnitRegister value = *reinterpret_cast<const volatile UnitRegister*>(at);
  return bitCast<Unit>(value);
}
#elif defined(__aarch64__)
// Declared here to keep the macros of <sys/auxv.h> out of users' kernels.
extern "C" unsigned long getauxval(unsigned long) noexcept;

// From Armv8.4 (HWCAP_USCAT in AT_HWCAP) an aligned pair of words is one access. Before that, a pair
// is whole only if an exclusive store to it succeeds, so a load writes back what it saw.
inline const bool kPairsAreWhole = getauxval(16) >> 25 & 1;

inline void storeUnit(u8* at, const Unit& unit) {
  const auto halves = bitCast<UnitHalves>(unit);
  if (kPairsAreWhole) {
    asm volatile("stp %1, %2, [%0]" ::"r"(at), "r"(halves.low), "r"(halves.high) : "memory");
  } else {
    u64 scratch;
    asm volatile("1: ldxp xzr, %0, [%1]; stxp %w0, %2, %3, [%1]; cbnz %w0, 1b"
                 : "=&r"(scratch)
                 : "r"(at), "r"(halves.low), "r"(halves.high)
                 : "memory");
  }
}

inline Unit loadUnit(const u8* at) {
  u64 low, high;
  if (kPairsAreWhole) {
    asm volatile("ldp %0, %1, [%2]" : "=&r"(low), "=&r"(high) : "r"(at) : "memory");
  } else {
    u32 failed;
    asm volatile("1: ldxp %0, %1, [%3]; stxp %w2, %0, %1, [%3]; cbnz %w2, 1b"
                 : "=&r"(low), "=&r"(high), "=&r"(failed)
                 : "r"(at)
                 : "memory");
  }
  return bitCast<Unit>(UnitHalves{low, high});
}
#else
#error "the cpu transport runs on amd64 and arm64"
#endif

}  // namespace weft::cpu
