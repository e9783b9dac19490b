// What stands in for each kernel on cpu, where a launch is one thread.

#include <cstdint>
#include <cstring>

namespace {

typedef uint32_t Unit __attribute__((vector_size(16)));

struct FloorArguments {
  const Unit* sources[16];
  Unit* destinations[16];
  uint64_t units;
  uint32_t sourceCount, destinationCount;
};

struct RepeatsArguments {
  const uint8_t* data;
  uint64_t* matches;
  uint64_t bytes, period;
};

template <int kUnits>
void prefetchAfter(const Unit* run) {
  constexpr int kAhead = 128, kUnitsPerLine = 4;
  for (int unit = 0; unit < kUnits; unit += kUnitsPerLine) __builtin_prefetch(run + kAhead + unit);
}

// Keeps a run of every source and destination streaming at once.
template <int kUnits>
void sumAt(const FloorArguments& args, uint64_t first) {
  Unit sum[kUnits] = {};
  for (uint32_t rank = 0; rank < args.sourceCount; ++rank) {
    prefetchAfter<kUnits>(args.sources[rank] + first);
#pragma GCC unroll 8
    for (int unit = 0; unit < kUnits; ++unit) sum[unit] += args.sources[rank][first + unit];
  }
  for (uint32_t rank = 0; rank < args.destinationCount; ++rank) {
    prefetchAfter<kUnits>(args.destinations[rank] + first);
#pragma GCC unroll 8
    for (int unit = 0; unit < kUnits; ++unit) args.destinations[rank][first + unit] = sum[unit];
  }
}

}  // namespace

extern "C" void weft_probe_empty(void*, const void*) {}

extern "C" void weft_probe_floor(void*, const void* bytes) {
  FloorArguments args;
  std::memcpy(&args, bytes, sizeof args);
  if (args.destinationCount == 0) {
    for (uint32_t rank = 0; rank < args.sourceCount; ++rank)
      std::memcpy(args.destinations[0] + rank * args.units, args.sources[rank], args.units * sizeof(Unit));
    return;
  }
  uint64_t unit = 0;
  for (; unit + 8 <= args.units; unit += 8) sumAt<8>(args, unit);
  for (; unit < args.units; ++unit) sumAt<1>(args, unit);
}

extern "C" void weft_probe_repeats(void*, const void* bytes) {
  RepeatsArguments args;
  std::memcpy(&args, bytes, sizeof args);
  // Only whether every byte matches is of use.
  const uint64_t compared = args.bytes - args.period;
  if (std::memcmp(args.data, args.data + args.period, compared) == 0) *args.matches += compared;
}
