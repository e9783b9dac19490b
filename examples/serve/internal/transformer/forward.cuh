// A layer's kernels, apart from its matrix products and norms. They compute in float32.
#pragma once

#include "grid.cuh"

struct Zero {
  Values y;
};

WEFT_KERNEL(zero, Zero, 128, 1) { EACH_THREAD(i, args.y.size()) set(args.y, i, 0); }

struct Embed {
  Values y;
  Span<u32> history;  // each slot's tokens
  Inputs table;       // for this rank's tokens, from `first` on
  Span<const u32> rows;
  u32 first, width, context;
};

// Writes the embeddings that this rank has, and zeros for the others, so that the ranks' sum has all.
WEFT_KERNEL(embed, Embed, 128, 1) {
  EACH_THREAD(i, args.y.size()) {
    const Row row(args.rows, i / args.width);
    const u64 at = (u64{row.token} - args.first) * args.width + i % args.width;
    set(args.y, i, row.token >= args.first && at < args.table.size() ? get(args.table, at) : 0);
    if (i % args.width == 0 && row.slot != kNone)
      args.history.store(u64{row.slot} * args.context + row.position, row.token);
  }
}

struct Rotate {
  Values qkv;    // for each row, its queries, keys and values
  Values cache;  // for each slot, its keys' heads and its values' heads, each with `context` positions
  Inputs bias, qNorm, kNorm;  // empty if the model has none
  Span<const float> angles;   // for each position, a cosine and a sine for each pair of elements
  Span<const u32> rows;
  u32 heads, kvHeads, headWidth, context;
  float epsilon;
};

// Adds the bias, normalises, and applies RoPE. Queries stay in place, and keys and values go to the cache.
WEFT_KERNEL(rotate, Rotate, 128, 1) {
  const u32 width = args.headWidth, half = width / 2, allHeads = args.heads + 2 * args.kvHeads;
  EACH_WARP(i, args.qkv.size() / width) {
    const Row row(args.rows, i / allHeads);
    if (row.slot == kNone) continue;
    const u32 head = i % allHeads;
    const bool isQuery = head < args.heads, isValue = head >= args.heads + args.kvHeads;
    const Values from = rowOf(args.qkv, i, width);
    const u64 cached = u64{row.slot} * 2 * args.kvHeads + head - args.heads;
    const Values to = isQuery ? from : rowOf(args.cache, cached * args.context + row.position, width);
    const Inputs norm = isQuery ? args.qNorm : args.kNorm;
    const auto read = [&](u32 j) {
      return get(from, j) + (args.bias.size() > 0 ? get(args.bias, head * width + j) : 0);
    };

    const bool normalised = !isValue && norm.size() > 0;
    float squares = 0;
    if (normalised) EACH_IN_WARP(j, half) squares += read(j) * read(j) + read(j + half) * read(j + half);
    const float scale = math::rsqrt(warpSum(squares) / width + args.epsilon);

    const Span<const float> angles = rowOf(args.angles, row.position, width);
    EACH_IN_WARP(j, half) {
      const float a = read(j) * (normalised ? scale * get(norm, j) : 1);
      const float b = read(j + half) * (normalised ? scale * get(norm, j + half) : 1);
      const float cos = isValue ? 1 : angles.load(2 * j), sin = isValue ? 0 : angles.load(2 * j + 1);
      set(to, j, a * cos - b * sin);
      set(to, j + half, b * cos + a * sin);
    }
  }
}

struct Attend {
  Values y;
  Inputs qkv, cache;
  Span<const u32> rows;
  u32 heads, kvHeads, headWidth, context;
  u32 group, offset;  // how many heads share a key, and this rank's first head's place among those
};

// A CTA takes one head of one row, and keeps a running softmax over tiles that have a position for each
// thread. The threads then form stripes as wide as a head, which share out the tile's values.
WEFT_KERNEL(attend, Attend, 256, 3) {
  const u32 width = args.headWidth, units = width / 8, stripes = math::max(Cta::size() / units, 1u);
  const Shared query = Shared::base() + 128, sums = query + 4 * width, weights = sums + 4 * stripes * width;
  EACH_CTA(i, args.y.size() / width) {
    const u32 r = i / args.heads, head = i % args.heads;
    const Row row(args.rows, r);
    const u32 end = row.slot == kNone ? 0 : row.position + 1;
    const u64 keys = (u64{row.slot} * 2 * args.kvHeads + (head + args.offset) / args.group) * args.context;
    const u64 values = keys + u64{args.kvHeads} * args.context;
    const u64 own = r * (args.heads + 2 * args.kvHeads) + head;
    EACH_IN_CTA(u, units)(query + 32 * u).store(widen(unitOf(args.qkv, own * units + u)));
    EACH_IN_CTA(j, stripes * units)(sums + 32 * j).store(Eight{});
    Cta::sync();

    float top = kLowest, total = 0;
    EACH(first, 0, Cta::size(), end) {
      const u32 count = math::min(end - first, Cta::size());
      float score = 0;
      const auto key = [&](u32 u) { return unitOf(args.cache, (keys + first + Cta::rank()) * units + u); };
      eachLoaded(0, 1, Cta::rank() < count ? units : 0, key, [&](u32 u, Unit unit) {
        const Eight q = (query + 32 * u).load<Eight>(), x = widen(unit);
        EACH_OF_8(k) score += q.at[k] * x.at[k];
      });
      score = Cta::rank() < count ? score * math::rsqrt(static_cast<float>(width)) : kLowest;
      const float newTop = math::max(top, acrossCta(score, Greater{}));
      const float kept = math::exp(top - newTop), weight = math::exp(score - newTop);
      (weights + 4 * Cta::rank()).store(weight);
      top = newTop, total = total * kept + acrossCta(weight, Plus{});

      EACH_IN_CTA(j, stripes * units) {
        Eight sum = (sums + 32 * j).load<Eight>();
        EACH_OF_8(k) sum.at[k] *= kept;
        const u64 column = (values + first) * units + j % units;
        const auto value = [&](u32 p) { return unitOf(args.cache, column + p * units); };
        eachLoaded(j / units, stripes, count, value, [&](u32 p, Unit unit) {
          EACH_OF_8(k) sum.at[k] += (weights + 4 * p).load<float>() * widen(unit).at[k];
        });
        (sums + 32 * j).store(sum);
      }
      Cta::sync();
    }
    EACH_IN_CTA(element, width) {
      float all = 0;
      EACH(stripe, 0, 1, stripes) all += (sums + 4 * (stripe * width + element)).load<float>();
      set(args.y, u64{i} * width + element, end == 0 ? 0 : all / total);
    }
    Cta::sync();
  }
}

struct Gate {
  Values y;
  Inputs x;  // for each row, `units` gates and then as many values
  u32 units;
};

WEFT_KERNEL(swiglu, Gate, 128, 1) {
  const u32 perRow = args.units / 8;
  EACH_THREAD(i, args.y.size() / 8) {
    const u64 at = u64{i / perRow} * perRow + i;
    Eight gate = widen(unitOf(args.x, at)), y = widen(unitOf(args.x, at + perRow));
    EACH_OF_8(k) y.at[k] *= gate.at[k] / (1 + math::exp(-gate.at[k]));
    set(args.y, i, y);
  }
}
