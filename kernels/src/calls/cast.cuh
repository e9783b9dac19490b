// AllReduceCast: bfloat16 on the wire, float32 in the output, and either in the input.
#pragma once

#include "src/calls/fused.cuh"

namespace weft::kernels {

class Cast : public Unfused {
 public:
  static constexpr bool kHeavy = true;

  WEFT_FN explicit Cast(const weft_args& args) : Unfused(args), args_(fusedOf(args)) {}

  WEFT_FN bool convertsInput() const { return args_.input_type != WEFT_BFLOAT16; }
  WEFT_FN static bool convertsOutput() { return true; }

  template <bool kWhole>
  WEFT_FN Unit loadInput(Local place, u32 bytes) const {
    if (!convertsInput()) return loadPart<kWhole>(place, bytes);
    const Local from = doubled(place, args_.common.input);
    const u32 first = lesser(2 * bytes, kUnitBytes);
    const Array<Unit, 2> halves = {loadPart<kWhole>(from, first),
                                   loadPart<kWhole>(from + kUnitBytes, 2 * bytes - first)};
    return BFloat16::pack(bitCast<BFloat16::Values>(halves));
  }

  template <bool kWhole>
  WEFT_FN void storeOutput(Local place, const Unit& unit, u32 bytes) const {
    const float scale = args_.scale != 0 ? Local(args_.scale).load<float>() : 1.0f;
    const Local to = doubled(place, args_.common.output);
    const auto values = BFloat16::unpack(unit);
    const u32 first = lesser(2 * bytes, kUnitBytes);
    WEFT_UNROLL
    for (u32 half = 0; half < 2; ++half) {
      Float32::Values scaled;
      WEFT_UNROLL
      for (u32 i = 0; i < Float32::kCount; ++i) scaled.at[i] = values.at[half * Float32::kCount + i] * scale;
      storePart<kWhole>(to + half * kUnitBytes, Float32::pack(scaled), half == 0 ? first : 2 * bytes - first);
    }
  }

 private:
  WEFT_FN static Local doubled(Local place, u64 start) { return place + (place.address() - start); }

  const weft_fused_args& args_;
};

}  // namespace weft::kernels
