// Reduction operators on single values.
//
// Each has a State, start(), add(state, value, weight) and result(state, ranks). Only means use the
// weight: a partial mean travels as its result, weighted by the rank count, and a remainder(), which
// together restore the partial sum although it may not fit the element type.
//
// Every operator costs the general kernels time to compile, so those that can serve several ops or
// types are told which at run time.
#pragma once

#include "src/frame/args.h"
#include "weft/base.cuh"

namespace weft::kernels {

#if WEFT_CPU
inline float multiplyAdd(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiplyAdd(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
WEFT_FN float multiplyAdd(float a, float b, float c) { return __fmaf_rn(a, b, c); }
WEFT_FN double multiplyAdd(double a, double b, double c) { return __fma_rn(a, b, c); }
#endif

template <class T>
WEFT_FN bool isFinite(T value) {
  return value - value == 0;
}

// The finite value next to an infinity.
WEFT_FN float largestToward(float infinity) { return bitCast<float>(bitCast<u32>(infinity) - 1); }
WEFT_FN double largestToward(double infinity) { return bitCast<double>(bitCast<u64>(infinity) - 1); }

// Finite factors give a finite product.
WEFT_FN float saturatingProduct(float a, float b) {
  const float product = a * b;
  return (!isFinite(product) & isFinite(a) & isFinite(b)) ? largestToward(product) : product;
}

template <class T>
struct Sum {
  using State = T;
  static constexpr bool kHasRemainder = false;

  // Negative zero is the only float that adds nothing to both zeros.
  WEFT_FN static T start() { return -T(0); }
  WEFT_FN static void add(T& sum, T value, u32) { sum += value; }
  WEFT_FN static T result(T sum, u32) { return sum; }
};

// Of unsigned integers, which wrap. Signed ones have the same bits.
template <class T>
struct Product {
  using State = T;
  static constexpr bool kHasRemainder = false;

  WEFT_FN static T start() { return 1; }
  WEFT_FN static void add(T& product, T value, u32) { product *= value; }
  WEFT_FN static T result(T product, u32) { return product; }
};

template <class T>
struct SumOrProduct {
  using State = T;
  static constexpr bool kHasRemainder = false;

  bool multiplies;

  WEFT_FN T start() const { return multiplies ? T(1) : -T(0); }
  WEFT_FN void add(T& total, T value, u32) const { total = multiplies ? total * value : total + value; }
  WEFT_FN static T result(T total, u32) { return total; }
};

// The sum, product or mean of floats so narrow that their sum is always a normal float32, and their
// multiples by a rank count are exact. 8-bit floats saturate, and have too few bits for a remainder.
template <bool kEightBits>
struct SmallFloatTotal {
  using State = float;
  static constexpr bool kHasRemainder = !kEightBits;

  bool multiplies, divides;

  WEFT_FN float start() const { return multiplies ? 1 : -0.0f; }

  WEFT_FN void add(float& total, float value, u32 weight) const {
    const float product = kEightBits ? saturatingProduct(total, value) : total * value;
    total = multiplies ? product : total + value * static_cast<float>(weight);
  }

  // One correction makes a product with the reciprocal the rounded quotient, with no division per element.
  WEFT_FN float result(float total, u32 ranks) const {
    const float divisor = static_cast<float>(ranks), reciprocal = 1 / divisor;
    const float estimate = total * reciprocal;
    if (!(divides & isFinite(total))) return total;
    return multiplyAdd(multiplyAdd(estimate, divisor, -total), -reciprocal, estimate);
  }

  WEFT_FN static float remainder(float sum, float stored, u32 ranks) {
    const float left = sum - stored * static_cast<float>(ranks);
    return isFinite(left) && left != 0 ? left : -0.0f;
  }
};

// Keeps a second sum, scaled down, for when the first overflows. Scaling alone would lose subnormals.
template <class T>
struct FloatMean {
  struct State {
    T sum, scaled;
  };
  static constexpr bool kHasRemainder = true;
  static constexpr T kScale = 4096;

  WEFT_FN static State start() { return {-T(0), -T(0)}; }

  WEFT_FN static void add(State& state, T value, u32 weight) {
    state.sum = multiplyAdd(value, T(weight), state.sum);
    state.scaled = multiplyAdd(value, T(weight) * (1 / kScale), state.scaled);
  }

  WEFT_FN static T result(const State& state, u32 ranks) {
    const bool fits = isFinite(state.sum);
    const T mean = (fits ? state.sum : state.scaled) / T(ranks) * (fits ? 1 : kScale);
    // Rounding must not carry a mean of finite values past the largest one.
    return (isFinite(mean) | !isFinite(state.scaled)) ? mean : largestToward(mean);
  }

  WEFT_FN static T remainder(const State& state, T stored, u32 ranks) {
    const T left = isFinite(state.sum) ? multiplyAdd(stored, -T(ranks), state.sum)
                                       : multiplyAdd(stored, -T(ranks) * (1 / kScale), state.scaled) * kScale;
    return isFinite(left) && left != 0 ? left : -T(0);
  }
};

// Long division by a rank count, 16 bits at a time. A GPU has no instruction that divides integers.
class Division {
 public:
  WEFT_FN explicit Division(u32 ranks) : ranks_(ranks), reciprocal_(0x80000000u / ranks + 1) {}

  // Brings down a digit, and returns the quotient's. The first may be up to 2^16 times the rank count.
  WEFT_FN u32 next(u32 digit) {
    static_assert(WEFT_MAX_RANKS <= 128, "the reciprocal is exact, and a remainder fits an int8, up to here");
    const u32 dividend = left_ << 16 | digit;
    const u32 quotient = static_cast<u32>(u64{2 * dividend} * reciprocal_ >> 32);
    left_ = dividend - quotient * ranks_;
    return quotient;
  }

 private:
  u32 ranks_, reciprocal_, left_ = 0;
};

// The exact mean, truncated toward zero, of integers of up to 32 bits whose sum fits Wide.
template <class Wide>
struct IntegerMean {
  using State = Wide;
  static constexpr bool kHasRemainder = true;

  u32 signBit;  // 0 for an unsigned type

  WEFT_FN static Wide start() { return 0; }

  WEFT_FN void add(Wide& sum, u32 value, u32 weight) const {
    sum += (static_cast<Wide>(value ^ signBit) - static_cast<Wide>(signBit)) * static_cast<Wide>(weight);
  }

  WEFT_FN static u32 result(Wide sum, u32 ranks) {
    const Wide magnitude = sum < 0 ? -sum : sum;
    Division division(ranks);
    u32 mean = sizeof(Wide) == 8 ? division.next(static_cast<u32>(magnitude >> 16)) << 16 : 0;
    mean |= division.next(magnitude & 0xffff);
    return sum < 0 ? -mean : mean;
  }

  // Only the element's own bits count, and those do not depend on its sign.
  WEFT_FN static u32 remainder(Wide sum, u32 stored, u32 ranks) {
    return static_cast<u32>(sum) - stored * ranks;
  }
};

// The same for 64-bit values, whose upper and lower halves are summed apart.
struct LongMean {
  struct State {
    i64 upper;
    u64 lower;
  };
  static constexpr bool kHasRemainder = true;

  u32 signBit;  // of the upper half

  WEFT_FN static State start() { return {0, 0}; }

  WEFT_FN void add(State& sum, u64 value, u32 weight) const {
    IntegerMean<i64>{signBit}.add(sum.upper, static_cast<u32>(value >> 32), weight);
    sum.lower += u64{static_cast<u32>(value)} * weight;
  }

  WEFT_FN static u64 result(const State& sum, u32 ranks) {
    const i64 upper = sum.upper + static_cast<i64>(sum.lower >> 32);
    const u32 lower = static_cast<u32>(sum.lower);
    const bool negative = upper < 0;
    const u64 high = negative ? -upper - (lower != 0) : upper;
    const u32 low = negative ? -lower : lower;
    Division division(ranks);
    u64 mean = division.next(static_cast<u32>(high >> 16));
    mean = mean << 16 | division.next(high & 0xffff);
    mean = mean << 16 | division.next(low >> 16);
    mean = mean << 16 | division.next(low & 0xffff);
    return negative ? -mean : mean;
  }

  WEFT_FN static u64 remainder(const State& sum, u64 stored, u32 ranks) {
    return (static_cast<u64>(sum.upper) << 32) + sum.lower - stored * ranks;
  }
};

}  // namespace weft::kernels
