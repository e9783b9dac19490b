// The narrow floats. The 16-bit ones convert in pairs, round to nearest even, and turn every NaN into 0x7fff.
#pragma once

#include "weft/base.cuh"

namespace weft {

// bfloat16.
struct BFloat {
  u16 bits;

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

// IEEE float16.
struct Half {
  u16 bits;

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

// An 8-bit float. Rounding saturates at the largest finite value, and every NaN becomes 0x7f.
template <u32 kFractionBits, u32 kLargest>
struct Float8 {
  u8 bits;

  WEFT_FN static float widen(u32 byte) {
    const u32 magnitude = byte & 0x7f;
    const bool infinite = kFractionBits == 2 && magnitude == kLargest + 1;
    const u32 special = infinite ? 0x7f800000 : 0x7fffffff;
    const float value = magnitude > kLargest ? bitCast<float>(special) : finite(magnitude);
    return byte & 0x80 ? -value : value;
  }

  WEFT_FN static u32 round(float value) {
    if (value != value) return 0x7f;
    const float magnitude = value < 0 ? -value : value;
    u32 below = 0;
    for (u32 bit = 0x40; bit != 0; bit /= 2) {
      if (below + bit <= kLargest && finite(below + bit) <= magnitude) below += bit;
    }
    const float middle = (finite(below) + finite(below + 1)) / 2;
    const bool up = below < kLargest && (magnitude > middle || (magnitude == middle && below % 2 == 1));
    return (below + up) | (bitCast<u32>(value) >> 24 & 0x80);
  }

 private:
  WEFT_FN static float finite(u32 magnitude) {
    constexpr u32 kBias = (1 << (6 - kFractionBits)) - 1;
    const u32 exponent = magnitude >> kFractionBits;
    const u32 significand = magnitude % (1 << kFractionBits) + (exponent != 0 ? 1 << kFractionBits : 0);
    return significand * bitCast<float>((127 + (exponent != 0 ? exponent : 1) - kBias - kFractionBits) << 23);
  }
};

using E4M3 = Float8<3, 0x7e>;
using E5M2 = Float8<2, 0x7b>;

}  // namespace weft
