// Modules and launches of the probe kernel, and an NVRTC whose every cubin is that kernel.
#pragma once

#include "probe_args.h"
#include "streams.h"

constexpr char kCubin[] = "pretend cubin";

// A module is its one function.
struct Function {
  int gpu;
  bool loaded = false;
  int maxShared = 0;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  Stream* stream;
  LaunchAttribute* attributes;
  unsigned attributeCount;
};

API cuModuleLoadData(Function** module, const char* image) {
  UnsafeCall call;
  REQUIRE(strcmp(image, kCubin) == 0);
  awaitKernels();
  *module = track(new Function{call.gpu});
  return kOk;
}

API cuModuleUnload(Function* module) { return UnsafeCall(), awaitKernels(), destroy(module), kOk; }

API cuModuleGetFunction(Function** function, Function* module, const char* name) {
  *function = module;
  return strcmp(name, "probe") == 0 ? kOk : kNotFound;
}

API cuFuncLoad(Function* function) { return Call(), function->loaded = true, kOk; }
API cuFuncGetAttribute(int* value, int, Function*) { return Call(), *value = 0, kOk; }
API cuCtxGetLimit(size_t* bytes, int) { return Call(), *bytes = 1024, kOk; }
API cuCtxSetLimit(int, size_t) { return UnsafeCall(), awaitKernels(), kOk; }

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  Call call;
  REQUIRE(attribute == 8 || (attribute == 9 && value >= 0 && value <= 100));
  if (attribute == 8) function->maxShared = value;
  return kOk;
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* ctas, Function*, int threads, size_t) {
  return Call(), *ctas = std::min(2, 1024 / threads), kOk;
}

inline bool runProbe(int gpu, const ProbeArgs& args) {
  auto word = [&](Address at) { return static_cast<volatile uint64_t*>(reach(gpu, at, 8)); };
  if (args.gate && *word(args.gate) == 0) return *word(args.watch) >> 32 != 0;
  const uint64_t value = (args.from ? *word(args.from) : 0) * 10 + args.digit;
  if (args.to) *word(args.to) = value;
  if (args.shift) {
    const Address unit = args.base + (args.peer << args.shift) + args.offset;
    *word(unit) = value;
    *word(unit + 8) = 0;
  }
  return true;
}

API cuLaunchKernelEx(const LaunchConfig* config, Function* function, ProbeArgs** params, void** extra) {
  StreamCall call(config->stream);
  REQUIRE(live.count(function) == 1 && function->gpu == call.gpu && function->loaded && extra == nullptr);
  REQUIRE(config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1);
  REQUIRE(static_cast<int>(config->sharedBytes) <= function->maxShared && config->attributeCount <= 1);
  if (config->attributeCount) REQUIRE(config->attributes->id == 6 && config->attributes->value[0] == 1);
  return enqueue(config->stream, [gpu = call.gpu, args = *params[0]] { return runProbe(gpu, args); });
}

API nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, kOk; }
extern "C" const char* nvrtcGetErrorString(int) { return "pretend error"; }
API nvrtcCreateProgram(const void** program) { return *program = kCubin, kOk; }
API nvrtcDestroyProgram() { return kOk; }
API nvrtcCompileProgram() { return kOk; }
API nvrtcGetCUBINSize(void*, size_t* bytes) { return *bytes = sizeof kCubin, kOk; }
API nvrtcGetCUBIN(void*, char* cubin) { return strcpy(cubin, kCubin), kOk; }
API nvrtcGetPTXSize(void*, size_t* bytes) { return *bytes = 0, kOk; }
API nvrtcGetPTX() { return kOk; }
API nvrtcGetProgramLogSize(void*, size_t* bytes) { return *bytes = 0, kOk; }
API nvrtcGetProgramLog() { return kOk; }
