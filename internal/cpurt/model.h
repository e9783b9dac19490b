// One communicator's checking model. A thread of its own runs the grids of all ranks, one at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "scheduler.h"

namespace weft::cpu {

// A sync, fence, submit, flush or retire in a kernel's source.
struct Step {
  std::string action, file;
  int line;

  bool operator==(const Step& other) const {
    return line == other.line && action == other.action && file == other.file;
  }
};

class Model : public std::enable_shared_from_this<Model> {
 public:
  explicit Model(const weft_cpu_model_options& options, Step skipped)
      : options(options), skipped_(std::move(skipped)) {}

  const weft_cpu_model_options options;
  std::atomic<u64> failedTransfers{0};

  // Returns when the grid has ended, or the model has found a violation.
  void run(const Launch&, u32 rank);

  // Null until there is one. It does not change afterwards.
  const Violation* violation() const { return broken_ ? &violation_ : nullptr; }

  // Records that a kernel has come to a step, and tells whether that is the one to leave out.
  bool note(const Step&);
  // The steps in the order that they were first reached, or null past the last.
  const Step* step(size_t index);

  // Records a transfer, if the options ask for a trace.
  void trace(const weft_cpu_transfer&);
  weft_cpu_transfer traced(size_t index);

 private:
  class Driver;

  struct Request {
    const Launch& launch;
    u32 rank;
    bool done = false;
  };

  const Step skipped_;
  std::atomic<bool> broken_{false}, hasArrivals_{false};
  Violation violation_;

  std::mutex lock_;
  std::condition_variable arrived_, finished_;
  std::vector<Request*> arrivals_;
  std::deque<Step> steps_;
  std::vector<weft_cpu_transfer> transfers_;
  bool driven_ = false;
  u64 drivers_ = 0;
};

}  // namespace weft::cpu
