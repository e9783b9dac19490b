// The pretend driver's devices and contexts. Package fakecuda describes it.
#include "kernels.h"

static bool initialised = false;

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static void checkQueues() {
  const char* wanted = getenv("FAKE_CUDA_QUEUES");
  const char* seen = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  REQUIRE(wanted == nullptr || strcmp(wanted, seen ? seen : "") == 0);
}

API cuInit(unsigned) {
  checkQueues();
  const int status = setting("FAKE_CUDA_INIT", kOk);
  initialised = status == kOk;
  return status;
}

API cuDriverGetVersion(int* version) { return *version = 13000, kOk; }
API cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_PRETEND", kOk; }
API cuGetErrorString(int, const char** text) { return *text = "the pretend driver refused", kOk; }
API cuDeviceGetCount(int* count) { return *count = kGpus, initialised ? kOk : kNotInitialised; }
API cuDeviceGet(int* gpu, int ordinal) { return *gpu = ordinal, kOk; }
API cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Pretend GPU"), kOk; }
API cuDeviceGetUuid_v2(char* uuid, int gpu) { return memset(uuid, 0xa0 + gpu, 16), kOk; }
API cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kGpuBytes, kOk; }
API cuDeviceCanAccessPeer(int* can, int gpu, int peer) {
  return *can = gpu != peer && arePeers(gpu, peer), kOk;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> attributes = {
      {16, 132},                            // multiprocessors
      {38, 50 << 20},                       // L2 bytes
      {75, setting("FAKE_CUDA_MAJOR", 9)},  // compute capability
      {76, 0},
      {81, 228 << 10},  // shared memory per multiprocessor
      {102, 1},         // virtual memory management
      {103, 1},         // file descriptor handles
      {111, 1 << 10},   // shared memory reserved per block
  };
  if (attributes.count(attribute) == 0) return kInvalidValue;
  *value = attributes.at(attribute);
  return kOk;
}

API cuDevicePrimaryCtxRetain(Context** context, int gpu) {
  std::lock_guard guard(driverLock);
  checkQueues();
  *context = &primary[gpu];
  ++primary[gpu].references;
  return kOk;
}

API cuDevicePrimaryCtxRelease_v2(int gpu) {
  std::lock_guard guard(driverLock);
  REQUIRE(primary[gpu].references > 0);
  if (--primary[gpu].references == 0) REQUIRE(usedBytes[gpu] == 0);
  if (std::all_of(primary, primary + kGpus, [](const Context& c) { return c.references == 0; })) {
    REQUIRE(pump() && live.empty() && ranges.empty() && reservations.empty());
  }
  return kOk;
}

API cuCtxGetCurrent(Context** context) {
  return *context = contextStack.empty() ? nullptr : contextStack.back(), kOk;
}
API cuCtxPushCurrent_v2(Context* context) { return contextStack.push_back(context), kOk; }
API cuCtxCreate_v2(Context** context, unsigned, int gpu) {
  return cuCtxPushCurrent_v2(*context = new Context{gpu, 1});
}

API cuCtxPopCurrent_v2(Context** context) {
  REQUIRE(!contextStack.empty() && threadCaptureMode == kGlobalCapture);
  *context = contextStack.back();
  contextStack.pop_back();
  return kOk;
}

API cuCtxDestroy_v2(Context* context) {
  REQUIRE(contextStack.size() == 1 && contextStack.back() == context);
  contextStack.clear();
  delete context;
  return kOk;
}

API cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, threadCaptureMode), kOk; }

API cuGetProcAddress_v2(const char*, void** function, int, uint64_t, int*) {
  return *function = nullptr, kOk;
}
