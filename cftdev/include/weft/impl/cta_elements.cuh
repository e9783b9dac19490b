// How a CTA's collective names its call, packs its elements into packets, and reduces them.
#pragma once

#include "weft/reduction.cuh"

namespace weft::impl {

// These are the numbers of Go's plan.Collective, device.DType and engine.Op.
enum class Collective : u32 { kAllReduce = 1, kAllGather, kReduceScatter };

template <class T>
constexpr u32 kTypeCode = kSame<T, float>    ? 1
                          : kSame<T, Half>   ? 2
                          : kSame<T, BFloat> ? 3
                          : kSame<T, double> ? 4
                          : kSame<T, i32>    ? 5
                          : kSame<T, i64>    ? 6
                          : kSame<T, u32>    ? 9
                          : kSame<T, u64>    ? 10
                                             : 0;

template <Op kOp>
constexpr u32 kOpCode = kOp == Op::kSum   ? 1
                        : kOp == Op::kMin ? 3
                                          : 4;

// The words of a one-packet call header: its count, and its collective, dtype, op and flags.
struct CtaCall {
  u32 count, kind;
};

template <class T, Op kOp = Op::kSum>
WEFT_FN CtaCall describeCall(Collective collective, u32 count) {
  static_assert(kTypeCode<T> != 0,
                "a CTA's collectives take float, double, Half, BFloat, i32, u32, i64 and u64");
  static_assert(kOp == Op::kSum || kOp == Op::kMin || kOp == Op::kMax,
                "a CTA's collectives reduce with kSum, kMin and kMax");
  constexpr u32 kInKernel = 1;
  const u32 op = collective == Collective::kAllGather ? 0 : kOpCode<kOp>;
  return {count, static_cast<u32>(collective) | kTypeCode<T> << 8 | op << 16 | kInKernel << 24};
}

// The elements of one round. A packet holds consecutive ones in its first three words.
template <class T>
struct Stretch {
  static constexpr u32 kPerPacket = 12 / sizeof(T);

  u32 first, count;

  WEFT_FN u32 packets() const { return (count + kPerPacket - 1) / kPerPacket; }

  // Past the stretch's end a packet holds zeros, and no hook runs.
  template <class Load>
  WEFT_FN Unit pack(u32 packet, Load&& load) const {
    T values[kPerPacket] = {};
    WEFT_UNROLL
    for (u32 k = 0; k < kPerPacket; ++k) {
      if (packet * kPerPacket + k < count) values[k] = load(first + packet * kPerPacket + k);
    }
    return join(values);
  }

  template <class Store>
  WEFT_FN void unpack(u32 packet, const Unit& unit, Store&& store) const {
    WEFT_UNROLL
    for (u32 k = 0; k < kPerPacket; ++k) {
      if (packet * kPerPacket + k < count) store(first + packet * kPerPacket + k, element(unit, k));
    }
  }

  WEFT_FN static T element(const Unit& unit, u32 k) {
    if constexpr (sizeof(T) == 2) {
      return T{static_cast<u16>(unit.words[k / 2] >> k % 2 * 16)};
    } else if constexpr (sizeof(T) == 4) {
      return bitCast<T>(unit.words[k]);
    } else {
      return bitCast<T>(u64{unit.words[1]} << 32 | unit.words[0]);
    }
  }

  WEFT_FN static Unit join(const T (&values)[kPerPacket]) {
    Unit unit{};
    WEFT_UNROLL
    for (u32 k = 0; k < kPerPacket; ++k) {
      if constexpr (sizeof(T) == 2) {
        unit.words[k / 2] |= u32{values[k].bits} << k % 2 * 16;
      } else if constexpr (sizeof(T) == 4) {
        unit.words[k] = bitCast<u32>(values[k]);
      } else {
        unit = bitCast<Unit>(UnitHalves{bitCast<u64>(values[k]), 0});
      }
    }
    return unit;
  }
};

template <class T, bool kNarrow = sizeof(T) == 2>
struct Widened {
  using Type = T;
};
template <class T>
struct Widened<T, true> {
  using Type = float;
};

// The reduction of one packet from each rank.
template <Op kOp, class T>
class Total {
 public:
  WEFT_FN void add(const Unit& packet, bool isFirst) {
    Wide next[kCount];
    WEFT_UNROLL
    for (u32 k = 0; k < kCount; ++k) {
      if constexpr (sizeof(T) != 2) {
        next[k] = Stretch<T>::element(packet, k);
      } else if (k % 2 == 0) {
        T::widen(packet.words[k / 2], next[k], next[k + 1]);
      }
      values_[k] = isFirst ? next[k] : combine(values_[k], next[k]);
    }
  }

  WEFT_FN Unit result() const {
    if constexpr (sizeof(T) == 2) {
      return {T::narrow(values_[0], values_[1]), T::narrow(values_[2], values_[3]),
              T::narrow(values_[4], values_[5]), 0};
    } else {
      T values[kCount];
      WEFT_UNROLL
      for (u32 k = 0; k < kCount; ++k) values[k] = withOneNaN(values_[k]);
      return Stretch<T>::join(values);
    }
  }

 private:
  using Wide = typename Widened<T>::Type;
  static constexpr u32 kCount = Stretch<T>::kPerPacket;
  static constexpr bool kIsFloat = kSame<Wide, float> || kSame<Wide, double>;

  WEFT_FN static Wide combine(Wide a, Wide b) {
    if constexpr (kOp == Op::kSum && kIsFloat) {
      return a + b;
    } else if constexpr (kOp == Op::kSum) {
      return static_cast<Wide>(static_cast<u64>(a) + static_cast<u64>(b));
    } else {
      bool wins = kOp == Op::kMin ? b < a : b > a;
      if constexpr (kIsFloat) wins |= (b != b) | ((b == a) & (isNegative(b) == (kOp == Op::kMin)));
      return wins ? b : a;
    }
  }

  WEFT_FN static bool isNegative(float value) { return bitCast<i32>(value) < 0; }
  WEFT_FN static bool isNegative(double value) { return bitCast<i64>(value) < 0; }

  // Which of two NaNs an addition keeps is up to the compiler.
  WEFT_FN static Wide withOneNaN(Wide value) {
    if constexpr (kSame<Wide, float>) {
      return value != value ? bitCast<float>(~0u >> 1) : value;
    } else if constexpr (kSame<Wide, double>) {
      return value != value ? bitCast<double>(~0ull >> 1) : value;
    } else {
      return value;
    }
  }

  Wide values_[kCount] = {};
};

}  // namespace weft::impl
