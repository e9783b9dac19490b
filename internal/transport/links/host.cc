#include "source/link.cuh"

extern "C" void* weft_link_entry() { return reinterpret_cast<void*>(check_link); }
