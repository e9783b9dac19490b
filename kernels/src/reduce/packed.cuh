// Operators that work on all the elements in a 64-bit word at once, whatever their type.
#pragma once

#include "src/reduce/elements.cuh"

namespace weft::kernels {

// The lowest bit of each element in a word.
WEFT_FN u64 lowestBits(u32 width) {
  const u32 half = width == 8 ? 0x01010101 : width == 16 ? 0x00010001 : 1;
  return u64{width == 64 ? 0 : half} << 32 | half;
}

// The wrapping sum of integers.
class PackedSum {
 public:
  using State = u64;
  static constexpr bool kHasRemainder = false;

  WEFT_FN explicit PackedSum(Type type) : tops_(lowestBits(type.width()) << (type.width() - 1)) {}

  WEFT_FN static u64 start() { return 0; }

  // The top bits are added apart, so that no carry leaves an element.
  WEFT_FN void add(u64& sum, u64 word, u32) const {
    sum = ((sum & ~tops_) + (word & ~tops_)) ^ ((sum ^ word) & tops_);
  }

  WEFT_FN static u64 result(u64 sum, u32) { return sum; }

 private:
  u64 tops_;
};

// And, or and xor, by what they make of two set bits and of one.
class Bitwise {
 public:
  using State = u32;
  static constexpr bool kHasRemainder = false;

  WEFT_FN explicit Bitwise(u32 op) : ofBoth_(op == WEFT_XOR ? 0 : ~0u), ofOne_(op == WEFT_AND ? 0 : ~0u) {}

  WEFT_FN u32 start() const { return ~ofOne_; }
  WEFT_FN void add(u32& bits, u32 word, u32) const {
    bits = (bits & word & ofBoth_) | ((bits ^ word) & ofOne_);
  }
  WEFT_FN static u32 result(u32 bits, u32) { return bits; }

 private:
  u32 ofBoth_, ofOne_;
};

// Min and max. Each element becomes an unsigned key, and the greatest key wins. So -0 is below +0.
// A NaN is noted apart, and beats everything.
class Extreme {
 public:
  struct State {
    u64 best, nans;
  };
  static constexpr bool kHasRemainder = false;

  WEFT_FN Extreme(Type type, bool least) : topShift_(type.width() - 1) {
    const u64 ones = lowestBits(type.width());
    tops_ = ones << topShift_;
    floatSigns_ = type.isFloat() ? tops_ : 0;
    flips_ = (type.isSigned() ? tops_ : 0) ^ (least ? ~0ull : 0);
    // The NaNs are the highest magnitudes: one for each fraction but 0, or in e4m3 only one.
    nanCounts_ = (ones << (type.number == WEFT_FLOAT8_E4M3 ? 1 : type.fractionBits())) - ones;
  }

  WEFT_FN static State start() { return {0, 0}; }

  WEFT_FN void add(State& state, u64 word, u32) const {
    const u64 key = reverseNegatives(word) ^ flips_, best = state.best;
    const u64 winsBelowTop = (key | tops_) - (best & ~tops_);
    const u64 wins = ((key & ~best) | (~(key ^ best) & winsBelowTop)) & tops_;
    state.best ^= (key ^ best) & (wins | bitsBelow(wins));
    state.nans |= (word & ~tops_) + nanCounts_;
  }

  WEFT_FN u64 result(const State& state, u32) const {
    const u64 nans = state.nans & tops_;
    return (reverseNegatives(state.best ^ flips_) | bitsBelow(nans)) & ~nans;
  }

 private:
  // The other bits of each element whose top bit is given.
  WEFT_FN u64 bitsBelow(u64 tops) const { return tops - (tops >> topShift_); }

  // Orders floats as signed integers, and back.
  WEFT_FN u64 reverseNegatives(u64 word) const { return word ^ bitsBelow(word & floatSigns_); }

  u32 topShift_;
  u64 tops_, floatSigns_, flips_, nanCounts_;
};

}  // namespace weft::kernels
