// Counts the bytes that equal the byte a period before. It counts matches and not differences, so that a
// launch which did nothing cannot pass for a clean result.

struct Arguments {
  const unsigned char* data;
  unsigned long long* matches;
  unsigned long long bytes, period;
};

extern "C" __global__ void __launch_bounds__(256) count_repeats(Arguments args) {
  const unsigned long long grid_threads = gridDim.x * blockDim.x;
  unsigned long long matches = 0;
#pragma unroll 8
  for (unsigned long long at = args.period + blockIdx.x * blockDim.x + threadIdx.x; at < args.bytes;
       at += grid_threads)
    matches += args.data[at] == args.data[at - args.period];
  if (matches != 0) atomicAdd(args.matches, matches);
}
