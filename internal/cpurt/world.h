// What the grids under one checking model share, from a launch until none of them is running.
#pragma once

#include <map>
#include <tuple>

#include "model.h"
#include "shadow.h"

namespace weft::cpu {

// SplitMix64, which gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  u64 next() {
    u64 z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  u32 below(u64 limit) { return next() % limit; }
  bool chance(double probability) { return (next() >> 11) * 0x1p-53 < probability; }

 private:
  u64 state_;
};

class World {
 public:
  static constexpr u32 kMaxIds = 1 << 14;
  static constexpr size_t kMaxCoveredBytes = 64 << 20;

  World(Model& model, u64 seed) : model(model), random(seed) {}

  Model& model;
  Random random;
  Joiner join;
  Shadow memory;
  // All that the grids which have ended did or saw. A grid that begins now follows it in every proxy.
  Clock ended;
  // Counts the events that could end a wait.
  u64 changes = 0;

  // Returns the first of `count` ids for a grid's threads.
  u32 takeIds(u32 count) {
    const auto spare = spareIds_.find(count);
    if (spare == spareIds_.end()) return (ids_ += count) - count;
    return spareIds_.extract(spare).mapped();
  }

  void returnIds(u32 first, u32 count) { spareIds_.emplace(count, first); }

  bool isTooLarge() const { return ids_ > kMaxIds || memory.coveredBytes() > kMaxCoveredBytes; }

  // A counter has a clock of its own, which ticks when it has counted all of a transfer.
  Stamp tick(const u8* counter) {
    Stamp& stamp = counters_[counter];
    if (stamp.epoch++ == 0) stamp.id = ids_++;
    return stamp;
  }

  // Adds to what a flag carries, as a red or an atomic does.
  void append(Cell& cell, Message message) {
    if (cell.message) joinAll(message, *cell.message, join);
    cell.message = std::make_shared<const Message>(std::move(message));
    ++changes;
  }

  // Notes that a kernel has come to a step, and tells whether it is to be left out.
  bool skips(const char* action, Site site) {
    const auto [step, isNew] = steps_.try_emplace({site.line, action, site.file});
    if (isNew) step->second = model.note({action, baseName(site.file), site.line});
    return step->second;
  }

 private:
  u32 ids_ = 0;
  std::multimap<u32, u32> spareIds_;
  std::map<const u8*, Stamp> counters_;
  std::map<std::tuple<int, const char*, const char*>, bool> steps_;
};

}  // namespace weft::cpu
