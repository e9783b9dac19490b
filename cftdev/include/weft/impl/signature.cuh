// Makes WEFT_KERNEL leave a description of its arguments in the binary, where Go reads it to check each
// launch, and keeps a kernel that has a Context from running after a failure. Only builds with WEFT_PROGRAM,
// those of Device.Compile and Comm.Compile, include this.
#pragma once

#include "weft/context.cuh"
#include "weft/floats.cuh"
#include "weft/span.cuh"

namespace weft::signature {

constexpr u32 kMaxMembers = 24;

// internal/compile/program has the same numbers and structs.
enum Kind : u32 { kUnknown, kScalar, kBool, kSpan, kWindow, kContext };

struct Member {
  u32 kind, dtype, bytes, alignment;
};

struct Signature {
  u32 maxThreads, bytes, count;
  Member members[kMaxMembers];
};

// A type's place in this list, from 1, is its DType in Go.
template <class T, class... Listed>
WEFT_FN constexpr u32 placeOf() {
  u32 place = 0;
  return ((++place, kSame<T, Listed>) || ...) ? place : 0;
}
template <class T>
constexpr u32 kDType =
    placeOf<T, float, Half, BFloat, double, i32, i64, u8, signed char, u32, u64, E4M3, E5M2>();
template <>
constexpr u32 kDType<long> = kDType<i64>;
template <>
constexpr u32 kDType<unsigned long> = kDType<u64>;

template <class T>
struct Traits {
  static constexpr u32 kType = kDType<T>;
  static constexpr Kind kKind = kSame<T, Context>         ? kContext
                                : kSame<T, Window>        ? kWindow
                                : kSame<T, bool>          ? kBool
                                : kType && !__is_class(T) ? kScalar
                                                          : kUnknown;
};

template <class T>
struct Traits<Span<T>> {
  static constexpr u32 kType = kDType<typename Span<T>::Element>;
  static constexpr Kind kKind = kType ? kSpan : kUnknown;
};

template <class... T>
struct Members {
  static_assert(((Traits<T>::kKind != kUnknown) && ...),
                "each member of a kernel's arguments must be a Span of a buffer's element type, a Window, "
                "a Context, a bool, a float, a double, or an integer of 8, 32 or 64 bits");

  // That of a member which is a Context. All of them are one rank's.
  const Watch* watch;

  WEFT_FN bool admitsLaunch() const {
    Grid::awaitEarlier();
    return !(kSame<T, Context> || ...) || Cta::all(Cta::rank() != 0 || watch->admitsLaunch());
  }

  WEFT_FN static constexpr Signature describe(u32 maxThreads, u32 bytes) {
    return {maxThreads,
            bytes,
            sizeof...(T),
            {Member{Traits<T>::kKind, Traits<T>::kType, sizeof(T), alignof(T)}...}};
  }
};

template <class T>
WEFT_FN const Watch* watchIn(const T&) {
  return nullptr;
}
WEFT_FN const Watch* watchIn(const Context& context) { return &context.watch; }

template <class... T>
WEFT_FN Members<T...> membersLike(const T&... members) {
  const Watch* watch = nullptr;
  ((watch = kSame<T, Context> ? watchIn(members) : watch), ...);
  return {watch};
}

// A struct has as many members as the most initialisers that it takes.
struct Anything {
  template <class T>
  WEFT_FN operator T() const;
};

template <class Args, class... Given>
WEFT_FN constexpr u32 countMembers(long) {
  return sizeof...(Given);
}

template <class Args, class... Given, class = decltype(Args{Given{}..., Anything{}})>
WEFT_FN constexpr u32 countMembers(int) {
  return countMembers<Args, Given..., Anything>(0);
}

template <class Args>
WEFT_FN auto membersOf([[maybe_unused]] const Args& args) {
  constexpr u32 kCount = countMembers<Args>(0);
  static_assert(kCount <= kMaxMembers, "a kernel's arguments have at most 24 members, and none is an array");
#define WEFT_BIND(count, ...)         \
  if constexpr (kCount == count) {    \
    const auto& [__VA_ARGS__] = args; \
    return membersLike(__VA_ARGS__);  \
  }
  WEFT_BIND(1, a)
  WEFT_BIND(2, a, b)
  WEFT_BIND(3, a, b, c)
  WEFT_BIND(4, a, b, c, d)
  WEFT_BIND(5, a, b, c, d, e)
  WEFT_BIND(6, a, b, c, d, e, f)
  WEFT_BIND(7, a, b, c, d, e, f, g)
  WEFT_BIND(8, a, b, c, d, e, f, g, h)
  WEFT_BIND(9, a, b, c, d, e, f, g, h, i)
  WEFT_BIND(10, a, b, c, d, e, f, g, h, i, j)
  WEFT_BIND(11, a, b, c, d, e, f, g, h, i, j, k)
  WEFT_BIND(12, a, b, c, d, e, f, g, h, i, j, k, l)
  WEFT_BIND(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  WEFT_BIND(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  WEFT_BIND(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  WEFT_BIND(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  WEFT_BIND(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  WEFT_BIND(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  WEFT_BIND(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  WEFT_BIND(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  WEFT_BIND(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  WEFT_BIND(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  WEFT_BIND(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  WEFT_BIND(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
#undef WEFT_BIND
  if constexpr (kCount == 0 || kCount > kMaxMembers) return Members<>{};
}

template <class Args>
using MembersOf = decltype(membersOf(*static_cast<const Args*>(nullptr)));

}  // namespace weft::signature

#undef WEFT_ADMITS
#define WEFT_ADMITS(args) weft::signature::membersOf(args).admitsLaunch()

#undef WEFT_EXPORT_KERNEL
#define WEFT_SIGNATURE(name, Args, maxThreads)             \
  const weft::signature::Signature weft_signature_##name = \
      weft::signature::MembersOf<Args>::describe(maxThreads, sizeof(Args))
#if WEFT_CPU
#define WEFT_EXPORT_KERNEL(name, Args, maxThreads)                                                   \
  static void name(weft::cpu::Machine*, const void*);                                                \
  extern "C" __attribute__((visibility("default"))) const weft::cpu::Entry weft_entry_##name = name; \
  extern "C" __attribute__((visibility("default"))) WEFT_SIGNATURE(name, Args, maxThreads);
#else
#define WEFT_EXPORT_KERNEL(name, Args, maxThreads) \
  extern "C" __device__ WEFT_SIGNATURE(name, Args, maxThreads);
#endif
