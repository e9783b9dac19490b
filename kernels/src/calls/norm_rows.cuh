// RMSNorm of the residual's rows.
#pragma once

#include "src/calls/fused.cuh"
#include "src/reduce/float_sum.cuh"

namespace weft::kernels {

// Floats is a FloatSum.
template <class Floats>
class Norm {
 public:
  using Values = typename Floats::State;

  WEFT_FN explicit Norm(const weft_fused_args& args) : args_(args), floats_(args.common) {}

  // The whole CTA normalises its share of the rows, with some warps for each. A row's squares are added up
  // block by block and then over the blocks, so its bits depend neither on how many warps share it nor on the
  // other rows.
  WEFT_FN void allRows() const {
    u32 together = 1;
    while (2 * together <= Warp::count() && u64{together} * Cta::count() < args_.rows) together *= 2;
    const u32 warps = Warp::count() / together, seat = Warp::index() / warps;
    const bool whole = (args_.common.output | args_.normed | args_.weight | rowBytes()) % kUnitBytes == 0;
    WEFT_NO_UNROLL
    for (u64 first = Cta::index() * together; first < args_.rows; first += Cta::count() * together) {
      const bool present = seat < together && first + seat < args_.rows;
      const Share share{first + seat, present ? rowBytes() : 0, seat, Warp::index() % warps, warps};
      whole ? normalise<true, 4 * kStagedScale>(share) : normalise<false, 1>(share);
      Cta::sync();
    }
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

  // After the frame, shared memory holds the sums of the blocks of each row in hand.
  static constexpr u32 kSumsBytes = WEFT_MAX_HIDDEN * sizeof(float) / Lanes::kBytes * sizeof(float);
  static_assert(WEFT_FRAME_BYTES + WEFT_MAX_THREADS / kWarpThreads * kSumsBytes <= WEFT_PORTS_AT);

  // A warp's part in a row. A warp that has none has no bytes.
  struct Share {
    u64 row;
    u32 bytes, seat, member, members;
  };

  WEFT_FN u32 widthShift() const { return args_.common.type == WEFT_FLOAT32 ? 2 : 1; }
  WEFT_FN u32 rowBytes() const { return args_.hidden << widthShift(); }
  WEFT_FN bool narrows() const { return args_.normed_type != args_.common.type; }

  template <bool kWhole, u32 kDepth>
  WEFT_FN void normalise(const Share& share) const {
    const Local residual = Local(args_.common.output) + share.row * rowBytes();
    const Shared sums = Shared::base() + WEFT_FRAME_BYTES + share.seat * kSumsBytes;
    eachBatch<kDepth>(share, [&](u32 first) {
      Lanes in[kDepth];
      load<kWhole>(in, residual, share, first);
      WEFT_UNROLL
      for (u32 i = 0; i < kDepth; ++i) {
        const u32 block = first + i * share.members;
        float squares = 0;
        eachPart(share, block,
                 [&](u32 slot, u32, u32) { squares = floats_.addSquares(squares, in[i].slots[slot]); });
        squares = warpSum(squares);
        if (Warp::rank() == 0 && block * Lanes::kBytes < share.bytes)
          (sums + block * sizeof(float)).store(squares);
      }
    });
    const float byScale = unscale();
    Cta::sync();

    float squares = 0;
    WEFT_NO_UNROLL
    for (u32 block = Warp::rank(); block * Lanes::kBytes < share.bytes; block += Warp::size())
      squares += (sums + block * sizeof(float)).template load<float>();
    const float byRow = factor(warpSum(squares));
    eachBatch<kDepth>(share, [&](u32 first) {
      Lanes in[kDepth], weights[kDepth];
      load<kWhole>(weights, Local(args_.weight), share, first);
      load<kWhole>(in, residual, share, first);
      WEFT_UNROLL
      for (u32 i = 0; i < kDepth; ++i) {
        eachPart(share, first + i * share.members, [&](u32 slot, u32 at, u32 bytes) {
          emit<kWhole>(share.row * rowBytes() + at,
                       scaled(in[i].slots[slot], weights[i].slots[slot], byRow, byScale), bytes);
        });
      }
    });
  }

  template <u32 kDepth, class Visit>
  WEFT_FN static void eachBatch(const Share& share, Visit visit) {
    WEFT_NO_UNROLL
    for (u32 first = share.member; first * Lanes::kBytes < share.bytes; first += kDepth * share.members)
      visit(first);
  }

  // Calls visit(slot, offset in the row, bytes) for each of this lane's units of a block.
  template <class Visit>
  WEFT_FN static void eachPart(const Share& share, u32 block, Visit visit) {
    const u32 start = lesser(block * Lanes::kBytes, share.bytes);
    Lanes::eachUnit(unitsIn(lesser(share.bytes - start, Lanes::kBytes)), [&](u32 slot, u32 unit) {
      const u32 at = start + unit * kUnitBytes;
      visit(slot, at, lesser(share.bytes - at, kUnitBytes));
    });
  }

  template <bool kWhole, u32 kDepth>
  WEFT_FN static void load(Lanes (&into)[kDepth], Local row, const Share& share, u32 first) {
    WEFT_UNROLL
    for (u32 i = 0; i < kDepth; ++i) {
      into[i].clear();
      eachPart(share, first + i * share.members,
               [&](u32 slot, u32 at, u32 bytes) { into[i].slots[slot] = loadPart<kWhole>(row + at, bytes); });
    }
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
