// The reductions that red and pullRed can do.
//
//                                  Sum   Min, Max   And, Or, Xor
//   u32, i32, u64, i64             both  both       both
//   Half, BFloat                   both  both
//   float                          both
//   double                         red
//   E4M3, E5M2                     pull  pull
//
// Integer sums wrap. Float sums round to nearest, in no set order and possibly after every addition.
// The result of Min or Max with a NaN is unspecified.
#pragma once

#include "weft/floats.cuh"

namespace weft {

enum class Op { kSum, kMin, kMax, kAnd, kOr, kXor };

// How PTX spells a reduction, where the hardware has it.
template <Op kOp, class T>
struct Spelling {
  static constexpr bool kRed = false, kPull = false;
};

// The first spelling is for fabric.try_red, the second for fabric.try_pullred, and the last for the
// instructions that work on a register.
#define WEFT_SPELL(op, T, canRed, canPull, red, pull, word) \
  template <>                                               \
  struct Spelling<Op::op, T> {                              \
    static constexpr bool kRed = canRed, kPull = canPull;   \
    static constexpr char kRedName[] = red;                 \
    static constexpr char kPullName[] = pull;               \
    static constexpr char kWordName[] = word;               \
  };
#define WEFT_SPELL_ALIKE(op, T, name) WEFT_SPELL(op, T, true, true, name, name, name)
// No form has a signed add; the unsigned one gives the same bits.
#define WEFT_SPELL_INTEGER(T, sign, bits)      \
  WEFT_SPELL_ALIKE(kSum, T, ".add.u" bits)     \
  WEFT_SPELL_ALIKE(kMin, T, ".min." sign bits) \
  WEFT_SPELL_ALIKE(kMax, T, ".max." sign bits) \
  WEFT_SPELL_ALIKE(kAnd, T, ".and.b" bits)     \
  WEFT_SPELL_ALIKE(kOr, T, ".or.b" bits)       \
  WEFT_SPELL_ALIKE(kXor, T, ".xor.b" bits)
#define WEFT_SPELL_NARROW(T, name)                                               \
  WEFT_SPELL(kSum, T, true, true, ".add." name, ".add." name, ".add." name "x2") \
  WEFT_SPELL(kMin, T, true, true, ".min." name, ".min." name, ".min." name "x2") \
  WEFT_SPELL(kMax, T, true, true, ".max." name, ".max." name, ".max." name "x2")
#define WEFT_SPELL_FLOAT8(T, name)                                \
  WEFT_SPELL(kSum, T, false, true, "", ".add.acc::f16." name, "") \
  WEFT_SPELL(kMin, T, false, true, "", ".min." name, "")          \
  WEFT_SPELL(kMax, T, false, true, "", ".max." name, "")

WEFT_SPELL_INTEGER(u32, "u", "32")
WEFT_SPELL_INTEGER(i32, "s", "32")
WEFT_SPELL_INTEGER(u64, "u", "64")
WEFT_SPELL_INTEGER(i64, "s", "64")
WEFT_SPELL_NARROW(Half, "f16")
WEFT_SPELL_NARROW(BFloat, "bf16")
WEFT_SPELL_ALIKE(kSum, float, ".add.f32")
WEFT_SPELL(kSum, double, true, false, ".add.f64", "", ".add.f64")
WEFT_SPELL_FLOAT8(E4M3, "e4m3")
WEFT_SPELL_FLOAT8(E5M2, "e5m2")

#undef WEFT_SPELL
#undef WEFT_SPELL_ALIKE
#undef WEFT_SPELL_INTEGER
#undef WEFT_SPELL_NARROW
#undef WEFT_SPELL_FLOAT8

// Takes a Reduction's place in a put.
struct Copy {
  static constexpr bool kIdempotent = true;
};

template <Op kOperation, class T>
struct Reduction : Spelling<kOperation, T> {
  using Element = T;
  static constexpr Op kOp = kOperation;
  // Whether applying it twice is the same as once.
  static constexpr bool kIdempotent = kOp != Op::kSum && kOp != Op::kXor;

  // Reduces the elements of two 32-bit words, for elements no wider.
  WEFT_FN static u32 combineWords(u32 a, u32 b) {
    if constexpr (sizeof(T) == 4) {
      return bitCast<u32>(apply(bitCast<T>(a), bitCast<T>(b)));
    } else if constexpr (sizeof(T) == 2) {
      float aLow, aHigh, bLow, bHigh;
      T::widen(a, aLow, aHigh);
      T::widen(b, bLow, bHigh);
      return T::narrow(apply(aLow, bLow), apply(aHigh, bHigh));
    } else {
      u32 word = 0;
      WEFT_NO_UNROLL
      for (u32 shift = 0; shift < 32; shift += 8) {
        word |= T::round(apply(T::widen(a >> shift & 0xff), T::widen(b >> shift & 0xff))) << shift;
      }
      return word;
    }
  }

  // Reduces the elements of two 64-bit words.
  WEFT_FN static u64 combine(u64 a, u64 b) {
    if constexpr (sizeof(T) == 8) {
      return bitCast<u64>(apply(bitCast<T>(a), bitCast<T>(b)));
    } else {
      return combineWords(static_cast<u32>(a), static_cast<u32>(b)) | u64{combineWords(a >> 32, b >> 32)}
                                                                          << 32;
    }
  }

  WEFT_FN static Unit combineUnits(const Unit& a, const Unit& b) {
    const auto x = bitCast<UnitHalves>(a), y = bitCast<UnitHalves>(b);
    return bitCast<Unit>(UnitHalves{combine(x.low, y.low), combine(x.high, y.high)});
  }

 private:
  // A GPU's float addition gives one NaN only.
  template <class Value>
  WEFT_FN static Value canonical(Value sum) {
    if constexpr (WEFT_CPU && kSame<Value, float>) return sum != sum ? bitCast<float>(0x7fffffffu) : sum;
    return sum;
  }

  template <class Value>
  WEFT_FN static Value apply(Value a, Value b) {
    if constexpr (kOp == Op::kSum && Value(0.5) == Value(0)) {
      return static_cast<Value>(static_cast<u64>(a) + static_cast<u64>(b));
    } else if constexpr (kOp == Op::kSum) {
      return canonical(a + b);
    } else if constexpr (kOp == Op::kMin) {
      return b < a ? b : a;
    } else if constexpr (kOp == Op::kMax) {
      return b > a ? b : a;
    } else {
      return kOp == Op::kAnd ? a & b : kOp == Op::kOr ? a | b : a ^ b;
    }
  }
};

}  // namespace weft
