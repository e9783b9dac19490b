// Reduction operators on single values.
//
// Each has a State, start(), add(state, value, weight) and result(state, ranks). Only means use the
// weight: a partial mean travels as its result, weighted by the rank count, and a remainder(), which
// together restore the partial sum although it may not fit the element type.
#pragma once

#include "weft/base.cuh"

namespace weft::kernels {

template <class T>
struct Limits;

template <>
struct Limits<float> {
  using Bits = u32;
  WEFT_FN static float highest() { return bitCast<float>(0x7f800000u); }
  WEFT_FN static float lowest() { return -highest(); }
  static constexpr float kLargest = 0x1.fffffep127f;
};

template <>
struct Limits<double> {
  using Bits = u64;
  WEFT_FN static double highest() { return bitCast<double>(0x7ffull << 52); }
  WEFT_FN static double lowest() { return -highest(); }
  static constexpr double kLargest = 0x1.fffffffffffffp1023;
};

template <class T>
struct Limits {
  static constexpr bool kSigned = T(-1) < T(1);
  WEFT_FN static T highest() { return static_cast<T>(~0ull >> (64 - 8 * sizeof(T) + kSigned)); }
  WEFT_FN static T lowest() { return ~highest(); }
};

template <class T>
constexpr bool kIsFloat = T(0.5) != T(0);

#if WEFT_CPU
inline float multiplyAdd(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiplyAdd(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
WEFT_FN float multiplyAdd(float a, float b, float c) { return __fmaf_rn(a, b, c); }
WEFT_FN double multiplyAdd(double a, double b, double c) { return __fma_rn(a, b, c); }
#endif

// Integers are summed unsigned, so that they wrap.
template <class T>
struct Sum {
  using State = T;
  static constexpr bool kIsMean = false;

  // Negative zero is the only float that adds nothing to both zeros.
  WEFT_FN static T start() { return -T(0); }
  WEFT_FN static void add(T& sum, T value, u32) { sum += value; }
  WEFT_FN static T result(T sum, u32) { return sum; }
};

// NaN wins, and -0 is below +0.
template <class T, bool kMax>
struct Extreme {
  using State = T;
  static constexpr bool kIsMean = false;

  WEFT_FN static T start() { return kMax ? Limits<T>::lowest() : Limits<T>::highest(); }

  WEFT_FN static void add(T& best, T value, u32) {
    bool wins = kMax ? value > best : value < best;
    if constexpr (kIsFloat<T>) {
      const bool negative = bitCast<typename Limits<T>::Bits>(value) >> (8 * sizeof(T) - 1);
      wins |= (value != value) | ((value == best) & (negative != kMax));
    }
    best = wins ? value : best;
  }

  WEFT_FN static T result(T best, u32) { return best; }
};

template <class T>
using Min = Extreme<T, false>;
template <class T>
using Max = Extreme<T, true>;

// Keeps a second sum, scaled down, for when the first overflows. Scaling alone would lose subnormals.
template <class T>
struct FloatMean {
  struct State {
    T sum, scaled;
  };
  static constexpr bool kIsMean = true;
  static constexpr T kScale = 4096;

  WEFT_FN static State start() { return {-T(0), -T(0)}; }

  WEFT_FN static void add(State& state, T value, u32 weight) {
    state.sum = multiplyAdd(value, T(weight), state.sum);
    state.scaled = multiplyAdd(value, T(weight) * (1 / kScale), state.scaled);
  }

  WEFT_FN static T result(const State& state, u32 ranks) {
    const bool fits = finite(state.sum);
    const T mean = (fits ? state.sum : state.scaled) / T(ranks) * (fits ? 1 : kScale);
    // Rounding must not carry a mean of finite values past the largest one.
    if (finite(mean) || !finite(state.scaled)) return mean;
    return mean > 0 ? Limits<T>::kLargest : -Limits<T>::kLargest;
  }

  WEFT_FN static T remainder(const State& state, T stored, u32 ranks) {
    const T left = finite(state.sum) ? multiplyAdd(stored, -T(ranks), state.sum)
                                     : multiplyAdd(stored, -T(ranks) * (1 / kScale), state.scaled) * kScale;
    return finite(left) && left != 0 ? left : -T(0);
  }

  WEFT_FN static bool finite(T value) { return value - value == 0; }
};

// The exact mean, truncated toward zero, of values whose sum fits Wide.
template <class T, class Wide>
struct IntegerMean {
  using State = Wide;
  static constexpr bool kIsMean = true;

  WEFT_FN static Wide start() { return 0; }
  WEFT_FN static void add(Wide& sum, T value, u32 weight) { sum += Wide{value} * Wide{weight}; }
  WEFT_FN static T result(Wide sum, u32 ranks) { return static_cast<T>(sum / Wide{ranks}); }
  WEFT_FN static T remainder(Wide sum, T stored, u32 ranks) {
    return static_cast<T>(sum - Wide{stored} * Wide{ranks});
  }
};

// The same for 64-bit values, whose upper and lower halves are summed apart.
struct LongMean {
  struct State {
    i64 upper;
    u64 lower;
  };
  static constexpr bool kIsMean = true;

  WEFT_FN static State start() { return {0, 0}; }

  WEFT_FN static void add(State& sum, i64 value, u32 weight) {
    sum.upper += (value >> 32) * i64{weight};
    sum.lower += u64{static_cast<u32>(value)} * weight;
  }

  WEFT_FN static i64 result(const State& sum, u32 ranks) {
    const i64 upper = sum.upper + static_cast<i64>(sum.lower >> 32);
    const u32 lower = static_cast<u32>(sum.lower);
    const bool negative = upper < 0;
    const u64 high = negative ? -upper - (lower != 0) : upper;
    const u32 low = negative ? -lower : lower;
    const u64 magnitude = (high / ranks << 32) + (high % ranks << 32 | low) / ranks;
    return static_cast<i64>(negative ? -magnitude : magnitude);
  }

  WEFT_FN static i64 remainder(const State& sum, i64 stored, u32 ranks) {
    return static_cast<i64>((static_cast<u64>(sum.upper) << 32) + sum.lower -
                            static_cast<u64>(stored) * ranks);
  }
};

}  // namespace weft::kernels
