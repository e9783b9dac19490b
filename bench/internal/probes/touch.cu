// Stands for a model's kernel between two calls: it reads the last output, and writes the next input with the
// values that are there.

struct Arguments {
  uint4* input;
  const uint4* output;
  unsigned long long input_units, output_units;
};

// The compiler may drop neither this load nor a store of what it gave.
__device__ uint4 load(const uint4* from) {
  uint4 unit;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
               : "l"(from));
  return unit;
}

extern "C" __global__ void __launch_bounds__(256) touch(Arguments args) {
  const unsigned long long units = max(args.input_units, args.output_units);
  for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < units;
       at += gridDim.x * blockDim.x) {
    if (at < args.output_units) load(args.output + at);
    if (at < args.input_units) args.input[at] = load(args.input + at);
  }
}
