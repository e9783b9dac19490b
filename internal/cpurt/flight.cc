#include "flight.h"

#include <cstring>
#include <numeric>

namespace weft::cpu {

Flight::Flight(World& world, const Operation& operation, const Actor& actor, u64 grid, Message message)
    : operation(operation),
      actor(actor),
      report(world.random.chance(world.model.options.faultRate) ? 1 + world.random.below(255) : 0),
      sharedSide(std::make_shared<Receipt>(Receipt{{}, {}, grid})),
      // Far fewer tests than a Watch makes before it can give up.
      patience(world.random.below(world.random.chance(0.1) ? 32 : 3)),
      world_(world),
      message_(std::make_shared<const Message>(std::move(message))),
      // A failure loses nothing, about half, or everything.
      lossRate_(report != 0 ? world.random.below(3) / 2.0 : 0) {
  world.model.failedTransfers += report != 0;
}

void Flight::reach(EndpointTable::Place data, EndpointTable::Place counter) {
  replicas.push_back({data, counter, std::make_shared<Receipt>(*sharedSide), operation.bytes / kUnitBytes});
}

void Flight::expectRetry() {
  for (Replica& replica : replicas) replica.receipt->fails = true;
}

void Flight::submit() {
  submitted_ = true;
  pieces_.resize(operation.bytes / kUnitBytes * (fetches(operation) ? 1 : replicas.size()));
  std::iota(pieces_.begin(), pieces_.end(), 0);
}

void Flight::readSource() {
  if (source_.empty()) source_.assign(operation.shared, operation.shared + operation.bytes);
}

void Flight::land(size_t pieces) {
  const u32 units = operation.bytes / kUnitBytes;
  for (; pieces != 0 && !pieces_.empty(); --pieces) {
    std::swap(pieces_[world_.random.below(pieces_.size())], pieces_.back());
    const u32 piece = pieces_.back(), at = piece % units * kUnitBytes;
    pieces_.pop_back();
    if (lossRate_ != 0 && world_.random.chance(lossRate_)) continue;
    if (!fetches(operation)) {
      tear(replicas[piece / units], at) ? pieces_.push_back(piece) : landUnit(replicas[piece / units], at);
      continue;
    }
    for (const Replica& replica : replicas)
      fetch(operation, operation.shared + at, replica.data.memory + at, kUnitBytes, &replica == &replicas[0]);
  }
  for (Replica& replica : replicas) {
    if (replica.uncountedBytes != 0 && (pieces_.empty() || world_.random.chance(0.5))) count(replica);
  }
  ++world_.changes;
}

// Lands either half of a put's unit, if the model tears units and the put changes both halves.
bool Flight::tear(const Replica& replica, u32 at) {
  if (!world_.model.options.tears || operation.kind != Operation::Kind::kPut ||
      operation.mask != Operation::kWholeUnit)
    return false;
  const u8* const from = (source_.empty() ? operation.shared : source_.data()) + at;
  u8* const to = replica.data.memory + at;
  if (wordAt(to) == wordAt(from) || wordAt(to + sizeof(u64)) == wordAt(from + sizeof(u64))) return false;
  const u32 half = world_.random.below(2) * sizeof(u64);
  std::memcpy(to + half, from + half, sizeof(u64));
  return true;
}

void Flight::landUnit(Replica& replica, u32 at) {
  const u8* const source = source_.empty() ? operation.shared : source_.data();
  deliver(operation, replica.data.memory + at, source + at, kUnitBytes);
  Cell& cell = world_.memory.at(replica.data.home + at);
  cell.land(*replica.receipt);
  if (operation.kind == Operation::Kind::kRed && cell.message) {
    world_.append(cell, *message_);
  } else {
    cell.message = message_;
  }
  --replica.unitsLeft;
  if (replica.counter.memory) replica.uncountedBytes += kUnitBytes;
}

// A partial count says nothing about which bytes have come.
void Flight::count(Replica& replica) {
  __atomic_fetch_add(reinterpret_cast<u64*>(replica.counter.memory), replica.uncountedBytes,
                     __ATOMIC_RELEASE);
  replica.uncountedBytes = 0;
  if (replica.unitsLeft != 0) return;
  replica.receipt->counted = world_.tick(replica.counter.home);
  const Clock counted = Clock().with({replica.receipt->counted});
  Message message = *message_;
  for (const Path path : {kPlain, kFabricToGeneric, kFabricToFabric, kCausal})
    world_.join(message[path], counted);
  world_.append(world_.memory.at(replica.counter.home), std::move(message));
}

void Flight::complete(Stamp stamp) {
  if (sharedSide->done.epoch == 0) sharedSide->done = stamp;
  for (Replica& replica : replicas) replica.receipt->done = stamp;
}

}  // namespace weft::cpu
