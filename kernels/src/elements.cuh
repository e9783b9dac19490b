// Element types: how a unit unpacks into the values that arithmetic is done on, and packs again.
#pragma once

#include "weft/floats.cuh"

namespace weft::kernels {

template <class T, u32 kCount>
struct Array {
  T at[kCount];
};

// A type that is computed on as it is stored.
template <class T>
struct Native {
  using Value = T;
  static constexpr u32 kCount = kUnitBytes / sizeof(T);
  using Values = Array<T, kCount>;

  WEFT_FN static Values unpack(const Unit& unit) { return bitCast<Values>(unit); }
  WEFT_FN static Unit pack(const Values& values) { return bitCast<Unit>(values); }
};

struct Uint8 {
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

// A 16-bit float, computed on as float32. Format rounds to nearest even; every NaN becomes 0x7fff.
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

using Float32 = Native<float>;
using Float64 = Native<double>;
using Float16 = Narrow<Half>;
using BFloat16 = Narrow<BFloat>;

}  // namespace weft::kernels
