// What stands in for cuBLAS on cpu.
#pragma once

#include "grid.cuh"

// The dot product of two rows. Its eight separate sums let the compiler use vector instructions.
WEFT_FN float dot(Inputs a, Inputs b) {
  const Local x = a.local(), y = b.local();
  float low[4] = {}, high[4] = {};
  EACH(at, 0, kUnitBytes, 2 * a.size()) {
    const Unit p = (x + at).load<Unit>(), q = (y + at).load<Unit>();
    for (u32 i = 0; i < 4; ++i) {
      low[i] += bitCast<float>(p.words[i] << 16) * bitCast<float>(q.words[i] << 16);
      high[i] += bitCast<float>(p.words[i] & 0xffff0000) * bitCast<float>(q.words[i] & 0xffff0000);
    }
  }
  return (low[0] + low[1]) + (low[2] + low[3]) + (high[0] + high[1]) + (high[2] + high[3]);
}

// y = x · wᵀ
template <class T>
WEFT_FN void product(Span<T> y, Inputs x, Inputs w, u32 depth) {
  const u64 rows = x.size() / depth, columns = w.size() / depth;
  EACH_THREAD(column, columns) {
    EACH(row, 0, 1, rows) {
      y.store(row * columns + column, math::fromFloat<T>(dot(rowOf(x, row, depth), rowOf(w, column, depth))));
    }
  }
}

template <class T>
struct Multiply {
  Span<T> y;
  Inputs x, w;
  u32 depth;
};

WEFT_KERNEL(multiply_bfloat16, Multiply<BFloat>, 128, 1) { product(args.y, args.x, args.w, args.depth); }
WEFT_KERNEL(multiply_float32, Multiply<float>, 128, 1) { product(args.y, args.x, args.w, args.depth); }

struct MultiplyEach {
  Span<const u64> ys, xs, ws;
  u32 rows, columns, depth;
};

WEFT_KERNEL(multiply_each, MultiplyEach, 128, 1) {
  const u64 rows = args.rows, columns = args.columns;
  EACH(i, 0, 1, args.ys.size()) {
    product(Values(Local(args.ys.load(i)), rows * columns), Inputs(Local(args.xs.load(i)), rows * args.depth),
            Inputs(Local(args.ws.load(i)), columns * args.depth), args.depth);
  }
}
