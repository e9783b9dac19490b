// The floor: the memory traffic of a collective with none of its synchronisation. A rank reads its share
// from SOURCES ranks and writes the sum to DESTINATIONS ranks, so each byte moves once. With no
// DESTINATIONS it sums nothing, and writes what it read side by side in its own output.

struct Arguments {
  unsigned long long sources[16], destinations[16];  // the share's address on each
  unsigned long long units;                          // 16 bytes each
  unsigned source_count, destination_count;          // for the stand-in on cpu
};

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = SOURCES == 1 ? 4 : 8;  // 8 for a lone source would spill registers
constexpr int kUnroll = SOURCES < kLoadsInFlight ? kLoadsInFlight / SOURCES : 1;
constexpr int kCtasPerSm = SOURCES <= kLoadsInFlight ? 2 : 1;

__device__ inline uint4* unit_at(unsigned long long address, unsigned long long unit) {
  uint4* pointer = reinterpret_cast<uint4*>(address) + unit;
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

extern "C" __global__ void __launch_bounds__(kThreads, kCtasPerSm) floor_traffic(Arguments args) {
#if __CUDA_ARCH__ >= 900
  // A collective may overlap its launch with the previous kernel, so its bound must too.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const unsigned long long grid_threads = gridDim.x * kThreads;
  for (unsigned long long first = blockIdx.x * kThreads + threadIdx.x; first < args.units;
       first += kUnroll * grid_threads) {
    uint4 loaded[kUnroll][SOURCES];
#pragma unroll
    for (int step = 0; step < kUnroll; step++) {
      const unsigned long long unit = first + step * grid_threads;
#pragma unroll
      for (int rank = 0; rank < SOURCES; rank++) {
        loaded[step][rank] = uint4{};
        if (unit < args.units) loaded[step][rank] = *unit_at(args.sources[rank], unit);
      }
    }
#pragma unroll
    for (int step = 0; step < kUnroll; step++) {
      const unsigned long long unit = first + step * grid_threads;
      uint4 sum{};
#pragma unroll
      for (int rank = 0; rank < SOURCES; rank++) {
        sum.x += loaded[step][rank].x;
        sum.y += loaded[step][rank].y;
        sum.z += loaded[step][rank].z;
        sum.w += loaded[step][rank].w;
        if (DESTINATIONS == 0 && unit < args.units)
          *unit_at(args.destinations[0], rank * args.units + unit) = loaded[step][rank];
      }
#pragma unroll
      for (int rank = 0; rank < DESTINATIONS; rank++) {
        if (unit < args.units) *unit_at(args.destinations[rank], unit) = sum;
      }
    }
  }
}
