// What the kernels share. Each works with any grid, down to the one thread that is fastest on cpu.
#pragma once

#include "weft/cft.cuh"
using namespace weft;

using Values = Span<BFloat>;
using Inputs = Span<const BFloat>;

constexpr float kLowest = -3.4e38f;
constexpr u32 kNone = ~0u;

WEFT_FN float get(Inputs from, u64 i) { return math::toFloat(from.load(i)); }
WEFT_FN void set(Values to, u64 i, float value) { to.store(i, math::fromFloat<BFloat>(value)); }

// Eight neighbours, which one access moves. Every row's length is a multiple of 8.
struct alignas(16) Eight {
  float at[8];
};
#define EACH_OF_8(k) WEFT_UNROLL for (u32 k = 0; k < 8; ++k)

WEFT_FN Unit unitOf(Inputs from, u64 i) { return from.slice(8 * i, 8 * i + 8).local().load<Unit>(); }
WEFT_FN Eight widen(Unit unit) {
  Eight x;
  EACH_OF_8(k) if (k % 2 == 0) BFloat::widen(unit.words[k / 2], x.at[k], x.at[k + 1]);
  return x;
}
WEFT_FN void set(Values to, u64 i, Eight x) {
  Unit unit;
  EACH_OF_8(k) if (k % 2 == 0) unit.words[k / 2] = BFloat::narrow(x.at[k], x.at[k + 1]);
  to.slice(8 * i, 8 * i + 8).local().store(unit);
}

// Row i of a matrix whose rows have that length.
template <class T>
WEFT_FN Span<T> rowOf(Span<T> matrix, u64 i, u64 length) {
  return matrix.slice(i * length, (i + 1) * length);
}

// These deal the numbers below `end` to the threads, warps or CTAs of the grid.
#define EACH(i, first, step, end) for (u32 i = (first); i < (end); i += (step))
#define EACH_THREAD(i, end) EACH(i, Cta::index() * Cta::size() + Cta::rank(), Cta::count() * Cta::size(), end)
#define EACH_WARP(i, end) \
  EACH(i, Cta::index() * Warp::count() + Warp::index(), Cta::count() * Warp::count(), end)
#define EACH_CTA(i, end) EACH(i, Cta::index(), Cta::count(), end)
// These deal them to the threads of one warp or CTA.
#define EACH_IN_WARP(i, end) EACH(i, Warp::rank(), Warp::size(), end)
#define EACH_IN_CTA(i, end) EACH(i, Cta::rank(), Cta::size(), end)

// Calls use(i, load(i)) for EACH's numbers. Eight loads fly at once, where a plain loop waits for each.
template <class Load, class Use>
WEFT_FN void eachLoaded(u32 first, u32 step, u32 end, Load load, Use use) {
  EACH(i, first, 8 * step, end) {
    decltype(load(i)) loaded[8] = {};
    EACH_OF_8(k) if (i + k * step < end) loaded[k] = load(i + k * step);
    EACH_OF_8(k) if (i + k * step < end) use(i + k * step, loaded[k]);
  }
}

struct Plus {
  WEFT_FN float operator()(float a, float b) const { return a + b; }
};
struct Greater {
  WEFT_FN float operator()(float a, float b) const { return math::max(a, b); }
};
struct Lesser {
  WEFT_FN u32 operator()(u32 a, u32 b) const { return math::min(a, b); }
};

// Combines a value from each thread of the CTA, in a fixed order. The warps are a power of two, and each
// takes a word of shared memory.
template <class T, class Combine>
WEFT_FN T acrossCta(T value, Combine combine) {
  value = acrossWarp(value, combine);
  if (Warp::rank() == 0) (Shared::base() + 4 * Warp::index()).store(value);
  Cta::sync();
  value = (Shared::base() + 4 * (Warp::rank() & (Warp::count() - 1))).load<T>();
  for (u32 mask = 1; mask < Warp::count(); mask *= 2) value = combine(value, Warp::shuffleXor(value, mask));
  Cta::sync();
  return value;
}

// A step's row is one token of one sequence. A row that only pads the step has the slot kNone.
struct Row {
  u32 token, slot, position;

  WEFT_FN Row(Span<const u32> rows, u32 i)
      : token(rows.load(3 * i)), slot(rows.load(3 * i + 1)), position(rows.load(3 * i + 2)) {}
};
