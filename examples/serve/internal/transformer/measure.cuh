// What only a measurement needs.
#pragma once

#include "grid.cuh"

struct Noise {
  Values y;
  u32 seed;
};

// Fills y with numbers of about the size that trained weights have.
WEFT_KERNEL(noise, Noise, 128, 1) {
  for (u64 i = Cta::index() * Cta::size() + Cta::rank(); i < args.y.size(); i += Cta::count() * Cta::size()) {
    u64 bits = (i + (u64{args.seed} << 40)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
    set(args.y, i, static_cast<i32>(bits >> 32) * 0x1p-36f);
  }
}

struct AddNorm {
  Values y, residual;
  Inputs x, weight;
  float epsilon;
};

// The part of AllReduceRMSNorm that needs no peer.
WEFT_KERNEL(add_norm, AddNorm, 512, 2) {
  const u32 units = args.weight.size() / 8;
  EACH_CTA(row, args.y.size() / args.weight.size()) {
    float squares = 0;
    EACH_IN_CTA(u, units) {
      Eight sum = widen(unitOf(args.residual, row * units + u)), x = widen(unitOf(args.x, row * units + u));
      EACH_OF_8(k) sum.at[k] += x.at[k], squares += sum.at[k] * sum.at[k];
      set(args.residual, row * units + u, sum);
    }
    const float scale = math::rsqrt(acrossCta(squares, Plus{}) / (8 * units) + args.epsilon);
    EACH_IN_CTA(u, units) {
      Eight y = widen(unitOf(args.residual, row * units + u)), weight = widen(unitOf(args.weight, u));
      EACH_OF_8(k) y.at[k] *= scale * weight.at[k];
      set(args.y, row * units + u, y);
    }
  }
}
