// Stands in for repeats.cu on cpu.
#include <cstdint>
#include <cstring>

extern "C" void weft_count_repeats(void*, const void* bytes) {
  struct {
    const uint8_t* data;
    uint64_t* matches;
    uint64_t bytes, period;
  } args;
  std::memcpy(&args, bytes, sizeof args);
  // Only whether every byte matches is of use.
  const uint64_t compared = args.bytes - args.period;
  if (std::memcmp(args.data, args.data + args.period, compared) == 0) *args.matches += compared;
}
