// The kernels' build for cpu.
#include "source/payloads.cuh"
#include "source/signals.cuh"

extern "C" void* weft_p2p_signals_entry() { return reinterpret_cast<void*>(weft_p2p_signals); }
extern "C" void* weft_p2p_payloads_entry() { return reinterpret_cast<void*>(weft_p2p_payloads); }
extern "C" unsigned long weft_p2p_args_bytes() { return sizeof(weft::p2p::Args); }
