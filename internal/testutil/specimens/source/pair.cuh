// What the checking model's specimens share. Each runs on two ranks, with one CTA of two warps.
#pragma once

#include "common.cuh"

namespace specimens {

// Offsets in both endpoints, and the length of every transfer.
constexpr u64 kReady = 2048, kFlag = 2064, kReply = 2080, kData = 4096;
constexpr u32 kBytes = 1024;

class Pair {
 public:
  // The ranks first wait for each other, with no fence, so that neither ends before the other begins.
  explicit Pair(const Args& args)
      : context{{args.endpoint, args.endpoint + 2, 0, 2, static_cast<u32>(args.rank),
                 kHardwareMulticast | kHardwareCounting | kOwnAccess | kMulticastAsked},
                args.watcher(),
                {args.home, 0, kReady},
                1,
                1,
                2,
                2},
        queue(Shared::base(), context.endpoints, context.watch),
        mistake_(args.n) {
    raise(kReady);
    see(kReady);
  }

  ~Pair() { (void)queue.close(); }

  const Context context;
  Queue<Cta> queue;
  const Shared barrier = Shared::base() + 64, tile = Shared::base() + 128;

  bool errs(u64 mistake) const { return mistake_ == mistake; }
  bool isRight() const { return errs(0); }
  bool leads() const { return context.rank() == 0; }
  u32 peer() const { return 1 - context.rank(); }
  Remote there(u64 offset) const { return context.endpoints.at(peer(), offset); }
  Local here(u64 offset) const { return Local(context.reserved.address + offset); }
  // This thread's share of a transfer.
  static u32 mine() { return Cta::rank() * kUnitBytes; }

  // A flag with no fences.
  void raise(u64 flag) {
    queue.signal(there(flag), 1);
    flush();
  }

  void see(u64 flag, Site site = {}) const {
    if (Cta::rank() == 0) context.watch.await([&] { return here(flag).poll(site) != 0; }, [] { return 0; });
    Cta::sync();
  }

  void flush() { (void)queue.flush(); }

  // The two halves of a handoff. Mistake 1 leaves out the release, and 2 the acquire.
  template <class Kind>
  void notify(u64 flag) {
    if (!errs(1)) return void(Kind::notify(queue, there(flag), 1));
    flush();
    Cta::sync();
    raise(flag);
  }

  template <class Kind>
  void await(u64 flag) const {
    errs(2) ? see(flag) : void(Kind::template await<Cta>(context, here(flag), 1, peer()));
  }

 private:
  u64 mistake_;
};

}  // namespace specimens
