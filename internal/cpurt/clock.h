// Vector clocks, and what one thread knows to be ordered before it.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "weft/base.cuh"

namespace weft::cpu {

// A moment in the life of a thread or a counter. Epoch 0 is one that has not come.
struct Stamp {
  u32 id = 0, epoch = 0;

  bool operator==(Stamp other) const { return id == other.id && epoch == other.epoch; }
};

// A set of moments. Copies share their storage, so threads that have just met hold one between them.
class Clock {
 public:
  u32 at(u32 id) const { return epochs_ && id < epochs_->size() ? (*epochs_)[id] : 0; }
  bool has(Stamp stamp) const { return stamp.epoch != 0 && at(stamp.id) >= stamp.epoch; }

  Clock with(const std::vector<Stamp>& stamps) const {
    auto epochs = epochs_ ? std::make_shared<Epochs>(*epochs_) : std::make_shared<Epochs>();
    for (const Stamp stamp : stamps) {
      if (stamp.id >= epochs->size()) epochs->resize(stamp.id + 1);
      (*epochs)[stamp.id] = std::max((*epochs)[stamp.id], stamp.epoch);
    }
    Clock made;
    made.epochs_ = std::move(epochs);
    return made;
  }

 private:
  friend class Joiner;
  using Epochs = std::vector<u32>;

  bool covers(const Clock& other) const {
    return epochs_->size() >= other.epochs_->size() &&
           std::equal(other.epochs_->begin(), other.epochs_->end(), epochs_->begin(), std::less_equal<u32>());
  }

  std::shared_ptr<const Epochs> epochs_;
};

// Joins clocks, and remembers the answers: a warp's lanes mostly ask the same question.
class Joiner {
 public:
  void operator()(Clock& into, const Clock& other) {
    if (!other.epochs_ || into.epochs_ == other.epochs_) return;
    if (!into.epochs_) return void(into = other);
    const auto bits = [](const Clock& clock) { return reinterpret_cast<size_t>(clock.epochs_.get()) / 16; };
    Answer& answer = answers_[(bits(into) * 31 + bits(other)) % answers_.size()];
    if (answer.a.epochs_ != into.epochs_ || answer.b.epochs_ != other.epochs_)
      answer = {into, other, joined(into, other)};
    into = answer.joined;
  }

 private:
  struct Answer {
    Clock a, b, joined;
  };

  static Clock joined(const Clock& a, const Clock& b) {
    if (a.covers(b)) return a;
    if (b.covers(a)) return b;
    auto epochs = std::make_shared<Clock::Epochs>(*a.epochs_);
    epochs->resize(std::max(epochs->size(), b.epochs_->size()));
    std::transform(b.epochs_->begin(), b.epochs_->end(), epochs->begin(), epochs->begin(),
                   [](u32 x, u32 y) { return std::max(x, y); });
    Clock made;
    made.epochs_ = std::move(epochs);
    return made;
  }

  std::array<Answer, 251> answers_;
};

// The kinds of order between an earlier access and a later one.
enum Path {
  kPlain,  // what syncs and every kind of fence give
  kGenericToFabric,
  kFabricToGeneric,
  kFabricToFabric,
  kRelayed,  // fabric to generic and on to fabric, which is as good as fabric to fabric
  kCausal,   // flags with no fences. It orders nothing, and tells a missing fence from a missing flag
  kPaths,
};

// What a flag tells those who poll it.
using Message = std::array<Clock, kPaths>;

// One thread's view of the past.
struct View {
  Stamp now;
  Message released, seen, acquired;
  // The accesses to shared memory that transfers may follow: other threads', and this one's last epoch.
  Clock fenced;
  u32 fencedEpoch = 0;

  bool follows(Stamp stamp) const {
    return stamp.epoch != 0 && (stamp.id == now.id || acquired[kPlain].has(stamp));
  }

  bool hasFenced(Stamp stamp) const {
    return fenced.has(stamp) || (stamp.id == now.id && stamp.epoch <= fencedEpoch);
  }

  // Ends the epoch, and returns all that is ordered before its end.
  Clock closeEpoch() { return acquired[kPlain].with({{now.id, now.epoch++}}); }

  void fenceShared() {
    fenced = acquired[kPlain];
    fencedEpoch = now.epoch++;
  }

  void release(Path path, Joiner& join) {
    released[kPlain] = released[path] = closeEpoch();
    if (path == kGenericToFabric) join(released[kRelayed], acquired[kFabricToGeneric]);
  }

  void acquire(Path path, Joiner& join) {
    join(acquired[kPlain], seen[kPlain]);
    join(acquired[path], seen[path]);
    join(acquired[path], released[path]);
    if (path == kGenericToFabric) join(acquired[kFabricToFabric], seen[kRelayed]);
  }

  // What a flag that the thread writes now carries.
  Message message(Joiner& join) {
    Message sent = released;
    sent[kCausal] = closeEpoch();
    join(sent[kCausal], seen[kCausal]);
    return sent;
  }
};

inline void joinAll(Message& into, const Message& other, Joiner& join) {
  for (u32 path = 0; path < kPaths; ++path) join(into[path], other[path]);
}

// Gives each of the threads at a sync what any of them knows.
inline void meet(const std::vector<View*>& views, Joiner& join) {
  View all;
  std::vector<Stamp> present, fenced;
  for (View* const view : views) {
    joinAll(all.released, view->released, join);
    joinAll(all.seen, view->seen, join);
    joinAll(all.acquired, view->acquired, join);
    join(all.fenced, view->fenced);
    present.push_back(view->now);
    if (view->fencedEpoch != 0) fenced.push_back({view->now.id, view->fencedEpoch});
  }
  all.acquired[kPlain] = all.acquired[kPlain].with(present);
  if (!fenced.empty()) all.fenced = all.fenced.with(fenced);
  for (View* const view : views) {
    all.now = {view->now.id, view->now.epoch + 1};
    *view = all;
  }
}

}  // namespace weft::cpu
