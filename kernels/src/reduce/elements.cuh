// Element types: how a unit unpacks into the values that arithmetic is done on, and packs again.
//
// A NaN always packs as the same bits: all of them set but the sign.
#pragma once

#include "src/frame/types.h"
#include "weft/floats.cuh"

namespace weft::kernels {

template <class T, u32 kCount>
struct Array {
  T at[kCount];
};

// A weft_type, taken apart.
struct Type {
  u32 number;

  WEFT_FN u32 width() const { return number & WEFT_WIDTH_MASK; }
  WEFT_FN u32 fractionBits() const { return number >> WEFT_FRACTION_SHIFT & WEFT_FRACTION_MASK; }
  WEFT_FN bool isFloat() const { return fractionBits() != 0; }
  WEFT_FN bool isSigned() const { return number & WEFT_SIGNED; }
};

// A type that is computed on as it is stored.
template <class T>
struct Native {
  using Value = T;
  static constexpr u32 kCount = kUnitBytes / sizeof(T);
  using Values = Array<T, kCount>;

  WEFT_FN static Values unpack(const Unit& unit) { return bitCast<Values>(unit); }

  WEFT_FN static Unit pack(Values values) {
    // A GPU's float32 arithmetic gives that NaN by itself.
    if constexpr (kSame<T, double> || (kSame<T, float> && WEFT_CPU)) {
      WEFT_UNROLL
      for (u32 i = 0; i < kCount; ++i) values.at[i] = values.at[i] == values.at[i] ? values.at[i] : nan();
    }
    return bitCast<Unit>(values);
  }

 private:
  WEFT_FN static T nan() {
    if constexpr (sizeof(T) == 8) {
      return bitCast<T>(~0ull >> 1);
    } else {
      return bitCast<T>(~0u >> 1);
    }
  }
};

struct Bytes {
  using Value = u32;
  static constexpr u32 kCount = kUnitBytes;
  using Values = Array<u32, kCount>;

  WEFT_FN static Values unpack(const Unit& unit) {
    Values values;
    WEFT_UNROLL
    for (u32 i = 0; i < kCount; ++i) values.at[i] = unit.words[i / 4] >> i % 4 * 8 & 0xff;
    return values;
  }

  WEFT_FN static Unit pack(const Values& values) {
    Unit unit{};
    WEFT_UNROLL
    for (u32 i = 0; i < kCount; ++i) unit.words[i / 4] |= (values.at[i] & 0xff) << i % 4 * 8;
    return unit;
  }
};

// A 16-bit float, computed on as float32. Format rounds to nearest even.
template <class Format>
struct Narrow {
  using Value = float;
  static constexpr u32 kCount = kUnitBytes / 2;
  using Values = Array<float, kCount>;

  WEFT_FN static Values unpack(const Unit& unit) {
    Values values;
    WEFT_UNROLL
    for (u32 word = 0; word < 4; ++word)
      Format::widen(unit.words[word], values.at[2 * word], values.at[2 * word + 1]);
    return values;
  }

  WEFT_FN static Unit pack(const Values& values) {
    Unit unit;
    WEFT_UNROLL
    for (u32 word = 0; word < 4; ++word)
      unit.words[word] = Format::narrow(values.at[2 * word], values.at[2 * word + 1]);
    return unit;
  }
};

// Either 8-bit float, computed on as float32.
class ByteFloats {
 public:
  using Value = float;
  static constexpr u32 kCount = kUnitBytes;
  using Values = Array<float, kCount>;

  WEFT_FN explicit ByteFloats(Type type) : format_(type.fractionBits()) {}

  WEFT_FN Values unpack(const Unit& unit) const {
    Values values;
    WEFT_UNROLL
    for (u32 i = 0; i < kCount; ++i) values.at[i] = format_.widen(unit.words[i / 4] >> i % 4 * 8);
    return values;
  }

  WEFT_FN Unit pack(const Values& values) const {
    Unit unit{};
    WEFT_UNROLL
    for (u32 i = 0; i < kCount; ++i) unit.words[i / 4] |= format_.round(values.at[i]) << i % 4 * 8;
    return unit;
  }

 private:
  Float8Format format_;
};

using Float32 = Native<float>;
using Float64 = Native<double>;
using Float16 = Narrow<Half>;
using BFloat16 = Narrow<BFloat>;

}  // namespace weft::kernels
