// RMSNorm of the residual's rows.
#pragma once

#include "src/calls/fused.cuh"
#include "src/calls/norm_squares.cuh"
#include "src/reduce/float_sum.cuh"

namespace weft::kernels {

// Floats is a FloatSum.
template <class Floats>
class Norm {
 public:
  using Values = typename Floats::State;

  WEFT_FN explicit Norm(const weft_fused_args& args) : args_(args), floats_(args.common) {}

  // The whole CTA normalises its rows.
  WEFT_FN void ownRows() const {
    const bool whole = (args_.common.output | args_.normed | args_.weight | rowBytes()) % kUnitBytes == 0;
    whole ? eachRow<true, 2 * kStagedScale>() : eachRow<false, 1>();
  }

  WEFT_FN float factor(float squares) const {
    return math::rsqrt(squares * args_.per_element + args_.epsilon);
  }

  WEFT_FN float unscale() const { return args_.scale != 0 ? 1.0f / Local(args_.scale).load<float>() : 1.0f; }

  WEFT_FN Values scaled(const Unit& residual, const Unit& weights, float factor, float unscale) const {
    Values values = floats_.unpack(residual);
    const Values weight = floats_.unpack(weights);
    WEFT_UNROLL
    for (u32 i = 0; i < 8; ++i) values.at[i] = values.at[i] * factor * weight.at[i] * unscale;
    return values;
  }

  // Stores the values of up to three aligned words. `at` and `bytes` are the residual's.
  WEFT_FN void emitWords(u32 at, const Values& values, u32 bytes) const {
    if (narrows())
      return storeRagged(Local(args_.normed) + (at >> widthShift()), narrowed(values), bytes >> widthShift());
    const Unit unit = floats_.result(values);
    WEFT_UNROLL
    for (u32 word = 0; word < 3; ++word) {
      if (4 * word < bytes) (Local(args_.normed) + (at + 4 * word)).store(unit.words[word]);
    }
  }

 private:
  using Lanes = Block<1>;

  // Shared memory holds the line sums of the rows in hand, in two sets so that a turn needs only one sync.
  // Where ports are deep they lie in the second warp's staging, since the first warp may still be signalling.
  static constexpr u32 kSumsAt = 128 + portBytes(kStagedScale * kPortDepth);
  static constexpr u32 kSetBytes = WEFT_MAX_HIDDEN * sizeof(float) / kLineBytes * sizeof(float);
  static_assert(2 * kSetBytes <= kPortDepth * Lanes::kBytes && kSumsAt + 2 * kSetBytes <= WEFT_PORTS_AT);

  WEFT_FN u32 widthShift() const { return floats_.type() == WEFT_FLOAT32 ? 2 : 1; }
  WEFT_FN u32 rowBytes() const { return args_.hidden << widthShift(); }
  WEFT_FN bool narrows() const { return args_.normed_type != args_.common.type; }

  // A row has as many warps as can hold it and its weights in registers, kHeld blocks each. They load their
  // next row while they work on this one. What they cannot hold is loaded twice.
  template <bool kWhole, u32 kHeld>
  WEFT_FN void eachRow() const {
    const u64 first = u64{Cta::index()} * args_.cta_rows;
    const i64 rows = lesser<i64>(args_.rows - first, args_.cta_rows);
    u32 shift = 0;
    WEFT_NO_UNROLL
    while (kHeld * Lanes::kBytes << shift < rowBytes() && 2u << shift <= Warp::count()) ++shift;
    const u32 together = Warp::count() >> shift, seat = Warp::index() >> shift,
              held = kHeld * Lanes::kBytes << shift;
    // Offsets and lengths are from `start` on in a row. A warp that has no row has no bytes.
    const u32 start = Warp::index() * kHeld * Lanes::kBytes & (held - 1);
    const auto bytesIf = [&](i64 left) -> i32 {
      return left > seat && seat < together ? rowBytes() - start : 0;
    };
    const auto eachHeld = [](auto visit) {
      WEFT_UNROLL
      for (u32 i = 0; i < kHeld; ++i) visit(i, i * Lanes::kBytes);
    };
    const auto eachBeyond = [&](i32 bytes, auto visit) {
      if (!WEFT_RARELY(held < rowBytes())) return;
      WEFT_NO_UNROLL
      for (i32 at = held - start + start / kHeld; at < bytes; at += held / kHeld) visit(at);
    };

    const Local residual(args_.common.output), weight = Local(args_.weight) + start;
    u64 offset = (first + seat) * rowBytes() + start;
    Lanes now[kHeld], next[kHeld], weights[kHeld];
    eachHeld([&](u32 i, i32 at) {
      next[i] = load<kWhole>(residual + offset, at, bytesIf(rows));
      weights[i] = load<kWhole>(weight, at, bytesIf(rows));
    });
    const float byScale = unscale();
    u32 set = 0;
    WEFT_NO_UNROLL
    for (i64 left = rows; left > 0; left -= together, offset += together * rowBytes(), set ^= kSetBytes) {
      const i32 bytes = bytesIf(left);
      const Shared sums = Shared::base() + (kSumsAt + set + seat * held / kLineBytes * sizeof(float));
      const auto square = [&](const Lanes& block, i32 at) {
        if (WEFT_CPU && at >= bytes) return;
        const u32 units = WEFT_CPU ? unitsIn(lesser<u32>(bytes - at, Lanes::kBytes)) : Lanes::kUnits;
        storeLineSquares(floats_, block, units,
                         sums + start / kLineBytes * sizeof(float) + at / kLineBytes * sizeof(float));
      };
      eachHeld([&](u32 i, i32 at) {
        now[i] = next[i];
        next[i] = load<kWhole>(residual + (offset + together * rowBytes()), at, bytesIf(left - together));
      });
      eachHeld([&](u32 i, i32 at) { square(now[i], at); });
      eachBeyond(bytes, [&](i32 at) { square(load<kWhole>(residual + offset, at, bytes), at); });
      Cta::sync();
      if (bytes <= 0) continue;

      const float byRow = factor(rowSquares(sums, (rowBytes() + kLineBytes - 1) / kLineBytes));
      const auto finish = [&](auto&& block, auto&& weights, i32 at) {
        // Otherwise the compiler keeps them as floats, which take twice the registers.
        for (u32 word = 0; word < 4; ++word)
          computeNow(block.slots[0].words[word], weights.slots[0].words[word]);
        eachPart(at, bytes, [&](u32 slot, u32 length) {
          emit<kWhole>(Lanes::placeOf(slot, offset) + at,
                       scaled(block.slots[slot], weights.slots[slot], byRow, byScale), length);
        });
      };
      eachHeld([&](u32 i, i32 at) { finish(now[i], weights[i], at); });
      eachBeyond(bytes, [&](i32 at) {
        finish(load<kWhole>(residual + offset, at, bytes), load<kWhole>(weight, at, bytes), at);
      });
    }
  }

  // Calls visit(slot, length) for each of this lane's units of the block at an offset, among so many bytes.
  template <class Visit>
  WEFT_FN static void eachPart(i32 at, i32 bytes, Visit visit) {
    Lanes::eachUnit(Lanes::kUnits, [&](u32 slot, u32 unit) {
      const i32 left = bytes - static_cast<i32>(unit * kUnitBytes);
      if (left > at) visit(slot, lesser<u32>(left - at, kUnitBytes));
    });
  }

  template <bool kWhole>
  WEFT_FN static Lanes load(Local from, i32 at, i32 bytes) {
    Lanes block;
    block.clear();
    eachPart(at, bytes, [&](u32 slot, u32 length) {
      block.slots[slot] = loadPart<kWhole>(Lanes::placeOf(slot, from) + at, kWhole ? kUnitBytes : length);
    });
    return block;
  }

  WEFT_FN Unit narrowed(const Values& values) const {
    const Float8Format format(Type{args_.normed_type}.fractionBits());
    Unit unit{};
    WEFT_UNROLL
    for (u32 i = 0; i < 8; ++i) unit.words[i / 4] |= format.round(values.at[i]) << i % 4 * 8;
    return unit;
  }

  template <bool kWhole>
  WEFT_FN void emit(u64 at, const Values& values, u32 bytes) const {
    if (!narrows()) return storePart<kWhole>(Local(args_.normed) + at, floats_.result(values), bytes);
    const Unit unit = narrowed(values);
    const Local to = Local(args_.normed) + (at >> widthShift());
    if (!kWhole) return storeRagged(to, unit, bytes >> widthShift());
    widthShift() == 2 ? to.store(unit.words[0]) : to.store(bitCast<UnitHalves>(unit).low);
  }

  const weft_fused_args& args_;
  Floats floats_;
};

}  // namespace weft::kernels
