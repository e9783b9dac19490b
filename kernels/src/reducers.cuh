// Reducers fold units together: one with the type and operator built in, one that picks them at run time.
//
//   start()                              an empty State
//   fold(state, units, count, weighted)  adds the first `count` units; bit i of `weighted` marks a partial
//   mean result(state), remainder(state)
#pragma once

#include "src/args.h"
#include "src/elements.cuh"
#include "src/operators.cuh"

namespace weft::kernels {

template <class Element, class Operator>
class Fixed {
 public:
  using State = Array<typename Operator::State, Element::kCount>;
  static constexpr bool kLean = true;
  static constexpr bool kHasRemainder = Operator::kIsMean;

  WEFT_FN explicit Fixed(const weft_args& args) : ranks_(args.ranks) {}

  WEFT_FN static u32 elementBytes() { return kUnitBytes / Element::kCount; }

  WEFT_FN State start() const {
    State state;
    WEFT_UNROLL
    for (u32 i = 0; i < Element::kCount; ++i) state.at[i] = Operator::start();
    return state;
  }

  template <u32 kBatch>
  WEFT_FN void fold(State& state, const Unit (&units)[kBatch], u32 count, u32 weighted) const {
    WEFT_UNROLL
    for (u32 source = 0; source < kBatch; ++source) {
      if (source >= count) continue;
      const auto values = Element::unpack(units[source]);
      const u32 weight = weighted >> source & 1 ? ranks_ : 1;
      WEFT_UNROLL
      for (u32 i = 0; i < Element::kCount; ++i) Operator::add(state.at[i], values.at[i], weight);
    }
  }

  WEFT_FN Unit result(const State& state) const {
    typename Element::Values values;
    WEFT_UNROLL
    for (u32 i = 0; i < Element::kCount; ++i) values.at[i] = Operator::result(state.at[i], ranks_);
    return Element::pack(values);
  }

  WEFT_FN Unit remainder([[maybe_unused]] const State& state, const Unit& result) const {
    auto values = Element::unpack(result);
    if constexpr (kHasRemainder) {
      WEFT_UNROLL
      for (u32 i = 0; i < Element::kCount; ++i)
        values.at[i] = Operator::remainder(state.at[i], values.at[i], ranks_);
    }
    return Element::pack(values);
  }

 private:
  u32 ranks_;
};

template <class Element>
using SumOf = Fixed<Element, Sum<typename Element::Value>>;

class General {
 public:
  // Wide enough for any Fixed's state.
  using State = Array<u32, 16>;
  static constexpr bool kLean = false;
  static constexpr bool kHasRemainder = true;

  WEFT_FN explicit General(const weft_args& args) : args_(args) {}

  // What a rank's own input goes through before it is sent or reduced.
  WEFT_FN bool prescales() const { return args_.op == WEFT_SCALED_SUM; }
  WEFT_FN Unit prescale(const Unit& unit) const { return unit; }

  WEFT_FN u32 elementBytes() const {
    u32 bytes = 0;
    dispatch([&](auto reducer) { bytes = reducer.elementBytes(); });
    return bytes;
  }

  WEFT_FN State start() const {
    State state{};
    dispatch([&](auto reducer) { keep(state, reducer.start()); });
    return state;
  }

  template <u32 kBatch>
  WEFT_FN void fold(State& state, const Unit (&units)[kBatch], u32 count, u32 weighted) const {
    // Shifting the units down keeps them in registers with one copy of the dispatch, not kBatch.
    Array<Unit, kBatch> left = bitCast<Array<Unit, kBatch>>(units);
    WEFT_NO_UNROLL
    for (u32 source = 0; source < lesser(count, kBatch); ++source) {
      const Unit next[1] = {left.at[0]};
      dispatch([&](auto reducer) {
        auto typed = view(state, reducer);
        reducer.fold(typed, next, 1, weighted >> source);
        keep(state, typed);
      });
      WEFT_UNROLL
      for (u32 i = 1; i < kBatch; ++i) left.at[i - 1] = left.at[i];
    }
  }

  WEFT_FN Unit result(const State& state) const {
    Unit unit{};
    dispatch([&](auto reducer) { unit = reducer.result(view(state, reducer)); });
    return unit;
  }

  WEFT_FN Unit remainder(const State& state, const Unit& result) const {
    Unit unit{};
    dispatch([&](auto reducer) {
      if constexpr (decltype(reducer)::kHasRemainder) unit = reducer.remainder(view(state, reducer), result);
    });
    return unit;
  }

 private:
  template <class Typed>
  WEFT_FN static void keep(State& state, const Typed& typed) {
    const auto words = bitCast<Array<u32, sizeof(Typed) / 4>>(typed);
    WEFT_UNROLL
    for (u32 i = 0; i < sizeof(Typed) / 4; ++i) state.at[i] = words.at[i];
  }

  template <class Reducer>
  WEFT_FN static typename Reducer::State view(const State& state, const Reducer&) {
    using Typed = typename Reducer::State;
    Array<u32, sizeof(Typed) / 4> words;
    WEFT_UNROLL
    for (u32 i = 0; i < sizeof(Typed) / 4; ++i) words.at[i] = state.at[i];
    return bitCast<Typed>(words);
  }

  template <class Visit>
  WEFT_FN void dispatch(Visit visit) const {
    switch (args_.type) {
      case WEFT_FLOAT32:
        return dispatchOp<Float32, Float32, FloatMean<float>>(visit);
      case WEFT_FLOAT16:
        return dispatchOp<Float16, Float16, FloatMean<float>>(visit);
      case WEFT_BFLOAT16:
        return dispatchOp<BFloat16, BFloat16, FloatMean<float>>(visit);
      case WEFT_FLOAT64:
        return dispatchOp<Float64, Float64, FloatMean<double>>(visit);
      case WEFT_INT32:
        return dispatchOp<Native<i32>, Native<u32>, IntegerMean<i32, i64>>(visit);
      case WEFT_INT64:
        return dispatchOp<Native<i64>, Native<u64>, LongMean>(visit);
      default:
        return dispatchOp<Uint8, Uint8, IntegerMean<u32, u32>>(visit);
    }
  }

  template <class Element, class Wrapping, class Mean, class Visit>
  WEFT_FN void dispatchOp(Visit visit) const {
    using Value = typename Element::Value;
    switch (args_.op) {
      case WEFT_SUM:
        return visit(SumOf<Wrapping>(args_));
      case WEFT_AVG:
        return visit(Fixed<Element, Mean>(args_));
      case WEFT_MIN:
        return visit(Fixed<Element, Min<Value>>(args_));
      default:
        return visit(Fixed<Element, Max<Value>>(args_));
    }
  }

  const weft_args& args_;
};

}  // namespace weft::kernels
