// The host build of the kernel that sends and receives.

#include "catalog.h"
#include "src/pair.cuh"

void* weft_pair_on_host(void) { return reinterpret_cast<void*>(weft_pair); }
