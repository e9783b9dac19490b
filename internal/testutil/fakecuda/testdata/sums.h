// The switch's sums of floats.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>

// It handles no NaN, since the link check makes none.
struct Floats16 {
  bool halves;  // or else bfloats
  bool narrow;  // each partial sum is rounded to the type
  bool flushes;

  int fractionBits() const { return halves ? 10 : 7; }
  int bias() const { return halves ? 15 : 127; }
  int infinity() const { return (2 * bias() + 1) << fractionBits(); }

  float widen(uint16_t bits) const {
    const int one = 1 << fractionBits(), size = bits & 0x7fff;
    const float value = size < one           ? (flushes ? 0 : ldexpf(size, 1 - bias() - fractionBits()))
                        : size == infinity() ? INFINITY
                                             : ldexpf(one + size % one, size / one - bias() - fractionBits());
    return bits >> 15 ? -value : value;
  }

  uint16_t round(float value) const {
    if (value == 0) return 0;
    int size = infinity();
    if (std::isfinite(value)) {
      const int exponent = std::max(ilogbf(value), 1 - bias());
      const int significand = nearbyintf(ldexpf(fabsf(value), fractionBits() - exponent));
      size = std::min(size, ((exponent + bias() - 1) << fractionBits()) + significand);
    }
    return (value < 0) << 15 | size;
  }

  // Adds a unit of each GPU, in the order of the GPUs.
  void add(void* to, const std::map<int, uint64_t*>& units) const {
    uint16_t lanes[8];
    for (int lane = 0; lane < 8; ++lane) {
      float sum = 0;
      for (auto [gpu, unit] : units) {
        sum += widen(unit[lane / 4] >> lane % 4 * 16);
        if (narrow) sum = widen(round(sum));
      }
      lanes[lane] = round(sum);
    }
    memcpy(to, lanes, sizeof lanes);
  }
};

inline void addFloats32(void* to, const std::map<int, uint64_t*>& units, bool flushes) {
  float sums[4] = {}, terms[4];
  for (auto [gpu, unit] : units) {
    memcpy(terms, unit, sizeof terms);
    for (int lane = 0; lane < 4; ++lane)
      sums[lane] += flushes && !std::isnormal(terms[lane]) ? 0 : terms[lane];
  }
  memcpy(to, sums, sizeof sums);
}
