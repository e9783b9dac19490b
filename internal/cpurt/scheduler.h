// Runs all of a grid's threads as fibers on the calling thread.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "fiber.h"
#include "weft/impl/machine.h"

namespace weft::cpu {

struct Launch {
  Entry entry;
  u32 ctas;
  u32 threads;
  u32 sharedBytes;
  const void* args;
};

class Scheduler : public Machine {
 public:
  explicit Scheduler(const Launch&);

  // Returns the fault that stopped the grid, or nothing.
  std::string run();

  bool sync(Scope, bool vote, Site) override;
  void pause(bool fruitless) override;
  u64 nanoseconds() override;
  void reject(const char* rule, Site site) override { fault(site, "%s", rule); }

 protected:
  ~Scheduler() = default;

  // Stops the grid. The running fiber is abandoned, so it must hold nothing that needs freeing.
  [[noreturn]] void fault(Site, const char* format, ...) __attribute__((format(printf, 3, 4)));

  // Called on a fiber whose kernel has returned.
  virtual void threadEnded() = 0;

  u32 fiberIndex() const { return cta * threads + thread; }
  bool inShared(const u8* at, u32 bytes) const {
    return at >= shared && at + bytes <= shared + launch_.sharedBytes;
  }

 private:
  struct Fiber {
    Stack stack;
    void* context = nullptr;
    bool verdict = true;  // of the last sync
  };

  // The threads of one warp or CTA that have reached a sync.
  struct Meeting {
    u32 members = 0;
    bool votes = true;
    std::vector<u32> waiting;
  };

  struct alignas(128) SharedLine {
    u8 bytes[128];
  };

  static void start(void* scheduler);
  Meeting& meeting(Scope);
  void adjournIfFull(Meeting&, u32 present);
  void suspend();
  void resume(u32 fiber);
  void idle();

  Launch launch_;
  u32 warpsPerCta_;
  u32 linesPerCta_;
  std::unique_ptr<SharedLine[]> sharedMemory_;
  std::vector<Fiber> fibers_;
  std::vector<Meeting> ctaMeetings_, warpMeetings_;
  std::deque<u32> runnable_;
  size_t living_;
  size_t fruitlessPauses_ = 0;
  u32 idleRounds_ = 0;
  void* context_ = nullptr;
  std::string fault_;
};

}  // namespace weft::cpu
