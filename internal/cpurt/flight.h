// A transfer under the checking model. Its units land one by one, in seeded order.
#pragma once

#include "instructions.h"
#include "world.h"

namespace weft::cpu {

class Flight {
 public:
  struct Replica {
    EndpointTable::Place data, counter;
    std::shared_ptr<Receipt> receipt;
    u32 unitsLeft = 0, uncountedBytes = 0;
  };

  Flight(World&, const Operation&, const Actor&, u64 grid, Message);

  const Operation operation;
  const Actor actor;
  // Not zero if the transfer is to fail.
  const u8 report;
  const std::shared_ptr<Receipt> sharedSide;
  std::vector<Replica> replicas;
  // How many more times its barrier can be tested in vain.
  u32 patience;

  void reach(EndpointTable::Place data, EndpointTable::Place counter);
  void expectRetry();
  void submit();
  bool isSubmitted() const { return submitted_; }
  bool hasLanded() const { return submitted_ && pieces_.empty(); }

  // Until this is called, each unit is read from shared memory as it lands.
  void readSource();
  void landSome() { land(1 + world_.random.below(pieces_.size() + 1)); }
  void landAll() { land(~size_t{0}); }
  // A thread has seen the transfer's phase end.
  void complete(Stamp);

 private:
  void land(size_t pieces);
  bool tear(const Replica&, u32 at);
  void landUnit(Replica&, u32 at);
  void count(Replica&);

  World& world_;
  std::shared_ptr<const Message> message_;
  double lossRate_;
  bool submitted_ = false;
  // The units that have yet to land, numbered through all replicas.
  std::vector<u32> pieces_;
  std::vector<u8> source_;
};

}  // namespace weft::cpu
