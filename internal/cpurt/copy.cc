#include "copy.h"

#include <cstring>

#include "weft/impl/machine.h"

namespace weft::cpu {
namespace {

constexpr size_t kLineBytes = 64;
// Only a transfer this long is taken for part of a stream. Packets travel in shorter ones, and fetching
// their neighbours would take lines from the rank that polls them.
constexpr size_t kStreamBytes = 4096;
// A kernel walks several streams a block at a time, which the processor's own prefetching follows badly.
constexpr size_t kAheadBytes = 8192;

// memcpy turns to string instructions at these lengths, and their start-up is then most of the time.
template <size_t kWidth>
__attribute__((always_inline)) inline void copyLines(u8* to, const u8* from, size_t bytes, const u8* stream) {
  typedef u64 Vector __attribute__((vector_size(kWidth), aligned(1), may_alias));
  for (size_t line = 0; line < bytes; line += kLineBytes) {
    if (stream) __builtin_prefetch(stream + line + kAheadBytes);
#pragma GCC unroll 4
    for (size_t at = 0; at < kLineBytes; at += kWidth)
      *reinterpret_cast<volatile Vector*>(to + line + at) =
          *reinterpret_cast<const Vector*>(from + line + at);
  }
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) void copyWideLines(u8* to, const u8* from, size_t bytes, const u8* stream) {
  copyLines<32>(to, from, bytes, stream);
}
#endif

void putUnit(u8* to, const u8* from) {
  Unit unit;
  std::memcpy(&unit, from, sizeof unit);
  storeUnit(to, unit);
}

}  // namespace

void copyUnits(u8* to, const u8* from, u32 bytes, const u8* stream) {
  if (bytes < kStreamBytes || bytes % kLineBytes != 0) return void(std::memcpy(to, from, bytes));
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return copyWideLines(to, from, bytes, stream);
#endif
  copyLines<kUnitBytes>(to, from, bytes, stream);
}

void putUnits(u8* to, const u8* from, u32 bytes) {
  size_t at = 0;
  for (; bytes >= kStreamBytes && at + kLineBytes <= bytes; at += kLineBytes) {
    __builtin_prefetch(to + at + kAheadBytes, 1);
#pragma GCC unroll 4
    for (size_t unit = 0; unit < kLineBytes; unit += kUnitBytes) putUnit(to + at + unit, from + at + unit);
  }
  for (; at < bytes; at += kUnitBytes) putUnit(to + at, from + at);
}

}  // namespace weft::cpu
