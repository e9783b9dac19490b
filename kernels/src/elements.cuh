// Element types: how a unit unpacks into the values that arithmetic is done on, and packs again.
#pragma once

#include "weft/base.cuh"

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

struct BFloat16Format {
  WEFT_FN static void widen(u32 pair, float& low, float& high) {
    low = bitCast<float>(pair << 16);
    high = bitCast<float>(pair & 0xffff0000);
  }

#if WEFT_CPU
  static u32 narrow(float low, float high) { return round(low) | round(high) << 16; }

  static u32 round(float value) {
    const u32 bits = bitCast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
#else
  WEFT_FN static u32 narrow(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
};

struct Float16Format {
#if WEFT_CPU
  static void widen(u32 pair, float& low, float& high) {
    low = widen(pair & 0xffff);
    high = widen(pair >> 16);
  }

  static u32 narrow(float low, float high) { return round(low) | round(high) << 16; }

  // Moves an exponent from one format's bias to the other's.
  static constexpr u32 kRebias = (127 - 15) << 23;

  static float widen(u32 half) {
    const u32 magnitude = half & 0x7fff;
    const u32 bits = magnitude < 0x0400   ? bitCast<u32>(static_cast<float>(magnitude) * 0x1p-24f)
                     : magnitude < 0x7c00 ? (magnitude << 13) + kRebias
                                          : magnitude << 13 | 0x7f800000;
    return bitCast<float>(bits | (half & 0x8000) << 16);
  }

  static u32 round(float value) {
    if (value != value) return 0x7fff;
    const u32 sign = bitCast<u32>(value) >> 16 & 0x8000;
    const float magnitude = __builtin_fabsf(value);
    if (magnitude >= 65520.0f) return sign | 0x7c00;
    // The last bit of 0.5 is worth one subnormal step, so the addition does the rounding.
    if (magnitude < 0x1p-14f) return sign | (bitCast<u32>(magnitude + 0.5f) - bitCast<u32>(0.5f));
    const u32 bits = bitCast<u32>(magnitude) - kRebias;
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
#else
  WEFT_FN static void widen(u32 pair, float& low, float& high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  }

  WEFT_FN static u32 narrow(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
};

using Float32 = Native<float>;
using Float64 = Native<double>;
using Float16 = Narrow<Float16Format>;
using BFloat16 = Narrow<BFloat16Format>;

}  // namespace weft::kernels
