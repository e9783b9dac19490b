// The part of the CUDA driver's ABI that Weft uses, declared here so that building needs no toolkit.
// Opaque driver pointers are integers: Go must never mistake one for a pointer of its own.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef uintptr_t cu_handle;
typedef uint64_t cu_address;

typedef struct {
  int type, id;
} cu_location;

typedef struct {
  int type, handle_types;
  cu_location location;
  void* win32_metadata;
  unsigned char flags[8];
} cu_allocation_prop;

typedef struct {
  cu_location location;
  int flags;
} cu_access;

typedef struct {
  int id;
  union {
    char pad[64];
    int flag;
    uint64_t align;
  } value;
} cu_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  cu_handle stream;
  cu_launch_attribute* attributes;
  unsigned attribute_count;
} cu_launch_config;

typedef struct {
  uint32_t devices;
  uint64_t bytes, handle_types, flags;
} cu_multicast_prop;

typedef struct {
  uint32_t type;
  int32_t members;  // a unicast endpoint's device, or a multicast endpoint's number of devices
  uint64_t bytes;
  uint32_t handle_types, flags;
} cu_endpoint_prop;

typedef struct {
  uint32_t type, id;
} cu_clique;

enum {
  kAllocationPinned = 1,
  kLocationDevice = 1,
  kAccessReadWrite = 3,
  kGranularityMinimum = 0,
  kGranularityRecommended = 1,
  kEndpointUnicast = 1,
  kEndpointMulticast = 2,
  kEndpointCounted = 1,
  kEndpointHandleFabric = 1,
  kHandleDescriptor = 1,
  kHandleFabric = 8,
  kHostPortableMapped = 3,
  kPeerNativeAtomics = 3,
  kStreamNonBlocking = 1,
  kCaptureRelaxed = 2,
  kCaptureActive = 1,
  kWaitAtLeast = 0,
  kLimitStackSize = 0,
  kPointerMemoryType = 2,
  kPointerBufferID = 7,
  kPointerDeviceOrdinal = 9,
  kLaunchProgrammaticSerialization = 6,
};

#define WEFT_DRIVER_SYMBOLS(X)                                                           \
  X(cuInit, unsigned)                                                                    \
  X(cuDriverGetVersion, int*)                                                            \
  X(cuGetErrorName, int, const char**)                                                   \
  X(cuGetErrorString, int, const char**)                                                 \
  X(cuGetProcAddress_v2, const char*, void**, int, uint64_t, int*)                       \
  X(cuDeviceGetCount, int*)                                                              \
  X(cuDeviceGet, int*, int)                                                              \
  X(cuDeviceGetName, char*, int, int)                                                    \
  X(cuDeviceGetUuid_v2, unsigned char*, int)                                             \
  X(cuDeviceTotalMem_v2, size_t*, int)                                                   \
  X(cuDeviceGetAttribute, int*, int, int)                                                \
  X(cuDeviceCanAccessPeer, int*, int, int)                                               \
  X(cuDeviceGetP2PAttribute, int*, int, int, int)                                        \
  X(cuDevicePrimaryCtxRetain, cu_handle*, int)                                           \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                   \
  X(cuCtxCreate_v2, cu_handle*, unsigned, int)                                           \
  X(cuCtxDestroy_v2, cu_handle)                                                          \
  X(cuCtxGetCurrent, cu_handle*)                                                         \
  X(cuCtxGetDevice, int*)                                                                \
  X(cuCtxSynchronize, void)                                                              \
  X(cuCtxPushCurrent_v2, cu_handle)                                                      \
  X(cuCtxPopCurrent_v2, cu_handle*)                                                      \
  X(cuCtxGetLimit, size_t*, int)                                                         \
  X(cuCtxSetLimit, int, size_t)                                                          \
  X(cuThreadExchangeStreamCaptureMode, int*)                                             \
  X(cuMemGetInfo_v2, size_t*, size_t*)                                                   \
  X(cuMemAlloc_v2, cu_address*, size_t)                                                  \
  X(cuMemFree_v2, cu_address)                                                            \
  X(cuMemHostAlloc, cu_handle*, size_t, unsigned)                                        \
  X(cuMemHostGetDevicePointer_v2, cu_address*, cu_handle, unsigned)                      \
  X(cuMemHostRegister_v2, void*, size_t, unsigned)                                       \
  X(cuMemHostUnregister, void*)                                                          \
  X(cuMemFreeHost, cu_handle)                                                            \
  X(cuMemGetAllocationGranularity, size_t*, const cu_allocation_prop*, int)              \
  X(cuMemCreate, uint64_t*, size_t, const cu_allocation_prop*, uint64_t)                 \
  X(cuMemRetainAllocationHandle, uint64_t*, cu_address)                                  \
  X(cuMemGetAddressRange_v2, cu_address*, size_t*, cu_address)                           \
  X(cuMemRelease, uint64_t)                                                              \
  X(cuMemGetAllocationPropertiesFromHandle, cu_allocation_prop*, uint64_t)               \
  X(cuMemExportToShareableHandle, void*, uint64_t, int, uint64_t)                        \
  X(cuMemImportFromShareableHandle, uint64_t*, void*, int)                               \
  X(cuMemAddressReserve, cu_address*, size_t, size_t, cu_address, uint64_t)              \
  X(cuMemAddressFree, cu_address, size_t)                                                \
  X(cuMemMap, cu_address, size_t, size_t, uint64_t, uint64_t)                            \
  X(cuMemUnmap, cu_address, size_t)                                                      \
  X(cuMemSetAccess, cu_address, size_t, const cu_access*, size_t)                        \
  X(cuPointerGetAttributes, unsigned, int*, void**, cu_address)                          \
  X(cuMemcpyAsync, cu_address, cu_address, size_t, cu_handle)                            \
  X(cuStreamCreate, cu_handle*, unsigned)                                                \
  X(cuStreamDestroy_v2, cu_handle)                                                       \
  X(cuStreamQuery, cu_handle)                                                            \
  X(cuStreamGetCtx, cu_handle, cu_handle*)                                               \
  X(cuStreamWaitEvent, cu_handle, cu_handle, unsigned)                                   \
  X(cuStreamIsCapturing, cu_handle, int*)                                                \
  X(cuStreamGetCaptureInfo_v3, cu_handle, int*, uint64_t*, void*, void*, void*, size_t*) \
  X(cuStreamWaitValue64_v2, cu_handle, cu_address, uint64_t, unsigned)                   \
  X(cuStreamBeginCapture_v2, cu_handle, int)                                             \
  X(cuStreamEndCapture, cu_handle, cu_handle*)                                           \
  X(cuEventCreate, cu_handle*, unsigned)                                                 \
  X(cuEventDestroy_v2, cu_handle)                                                        \
  X(cuEventRecord, cu_handle, cu_handle)                                                 \
  X(cuEventQuery, cu_handle)                                                             \
  X(cuEventElapsedTime, float*, cu_handle, cu_handle)                                    \
  X(cuGraphGetNodes, cu_handle, cu_handle*, size_t*)                                     \
  X(cuGraphDestroy, cu_handle)                                                           \
  X(cuGraphInstantiateWithFlags, cu_handle*, cu_handle, uint64_t)                        \
  X(cuGraphLaunch, cu_handle, cu_handle)                                                 \
  X(cuGraphExecDestroy, cu_handle)                                                       \
  X(cuModuleLoadData, cu_handle*, const void*)                                           \
  X(cuModuleUnload, cu_handle)                                                           \
  X(cuModuleGetFunction, cu_handle*, cu_handle, const char*)                             \
  X(cuFuncLoad, cu_handle)                                                               \
  X(cuFuncGetAttribute, int*, int, cu_handle)                                            \
  X(cuFuncSetAttribute, cu_handle, int, int)                                             \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, cu_handle, int, size_t)           \
  X(cuLaunchKernelEx, const cu_launch_config*, cu_handle, void**, void**)

// A driver may lack each of these groups.
#define WEFT_MULTICAST_SYMBOLS(X)                                             \
  X(cuMulticastGetGranularity, size_t*, const cu_multicast_prop*, int)        \
  X(cuMulticastCreate, uint64_t*, const cu_multicast_prop*)                   \
  X(cuMulticastAddDevice, uint64_t, int)                                      \
  X(cuMulticastBindMem, uint64_t, size_t, uint64_t, size_t, size_t, uint64_t) \
  X(cuMulticastUnbind, uint64_t, int, size_t, size_t)

#define WEFT_ENDPOINT_SYMBOLS(X)                                                               \
  X(cuLogicalEndpointGetLimits, uint64_t*, uint64_t*, const cu_endpoint_prop*)                 \
  X(cuLogicalEndpointIdReserve, uint32_t*, uint32_t)                                           \
  X(cuLogicalEndpointIdRelease, uint32_t, uint32_t)                                            \
  X(cuLogicalEndpointCreate, uint32_t, const cu_endpoint_prop*)                                \
  X(cuLogicalEndpointAddDevice, uint32_t, int)                                                 \
  X(cuLogicalEndpointExport, void*, uint32_t, uint32_t)                                        \
  X(cuLogicalEndpointImport, uint32_t, const void*, uint32_t)                                  \
  X(cuLogicalEndpointQuery, uint32_t, uint32_t, int*)                                          \
  X(cuLogicalEndpointBindMem, uint32_t, int, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t) \
  X(cuLogicalEndpointUnbind, uint32_t, int, uint64_t, uint64_t)                                \
  X(cuLogicalEndpointDestroy, uint32_t)

#define WEFT_CLIQUE_SYMBOLS(X)            \
  X(cuDeviceGetCliqueCount, size_t*, int) \
  X(cuDeviceGetCliqueInfo, cu_clique*, size_t*, int)

#define WEFT_DRIVER_FIELD(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
  WEFT_DRIVER_SYMBOLS(WEFT_DRIVER_FIELD)
  WEFT_MULTICAST_SYMBOLS(WEFT_DRIVER_FIELD)
  WEFT_ENDPOINT_SYMBOLS(WEFT_DRIVER_FIELD)
  WEFT_CLIQUE_SYMBOLS(WEFT_DRIVER_FIELD)
} cu_driver;
