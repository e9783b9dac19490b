// The runtime as Go calls it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Returns the length of the fault's text, or 0 if there was none.
size_t weft_cpu_run(void* entry, uint32_t ctas, uint32_t threads, uint32_t sharedBytes, const uint8_t* args,
                    size_t argBytes, uint8_t* fault, size_t faultBytes);

bool weft_cpu_reserve(uint32_t count, uint32_t* first);
void weft_cpu_release(uint32_t first, uint32_t count);
void weft_cpu_bind(uint32_t endpoint, uint64_t offset, uint8_t* memory, uint64_t bytes);
void weft_cpu_unbind(uint32_t endpoint, uint64_t offset);

#ifdef __cplusplus
}
#endif
