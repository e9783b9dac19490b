#include "model.h"

#include <set>
#include <thread>

#include "checked.h"

namespace weft::cpu {

using namespace std::chrono_literals;

// Runs grids until there are none. Everything before then is ordered before what comes after, so the
// books start afresh with each driver.
class Model::Driver {
 public:
  Driver(Model& model, u64 seed) : model_(model), world_(model, seed) {}

  void run() {
    Violation found;
    try {
      for (auto patience = kPatienceAtLaunch; !found && admit(patience);) {
        const size_t before = running_.size();
        found = takeTurn();
        patience = running_.size() < before ? kPatienceAtEnd : 0ms;
      }
    } catch (const std::bad_alloc&) {
      found = {rule::kTooLarge, "out of memory"};
    }
    if (found) stop(std::move(found));
  }

 private:
  // How long the others stand still for a rank with no grid, so that the host's timing matters less.
  static constexpr auto kPatienceAtLaunch = 20ms, kPatienceAtEnd = 1ms;
  // Enough turns for every Watch to look for an abort, and enough time for the host to give one.
  static constexpr u32 kTurnsBeforeSleep = 600;
  static constexpr auto kDeadlockAfter = 500ms;

  struct Running {
    Request* request;
    std::unique_ptr<CheckedGrid> grid;
    // Unequal shares of the turns let some ranks run far ahead.
    u32 share;
  };

  bool allRanksArePresent(const std::vector<Request*>& arrivals) const {
    std::set<u32> ranks;
    for (const Running& running : running_) ranks.insert(running.request->rank);
    for (const Request* request : arrivals) ranks.insert(request->rank);
    return ranks.size() == model_.options.ranks;
  }

  // Takes in new launches, and tells whether there is anything to run.
  bool admit(std::chrono::milliseconds patience) {
    if (patience == 0ms && !model_.hasArrivals_) return true;
    const size_t known = running_.size();
    {
      std::unique_lock<std::mutex> held(model_.lock_);
      auto& arrivals = model_.arrivals_;
      if (running_.empty() && arrivals.empty()) return model_.driven_ = false;
      model_.arrived_.wait_for(held, patience, [&] { return allRanksArePresent(arrivals); });
      std::stable_sort(arrivals.begin(), arrivals.end(), [](auto* a, auto* b) { return a->rank < b->rank; });
      running_.reserve(known + arrivals.size());
      for (Request* const request : arrivals)
        running_.push_back({request, nullptr, 1u << world_.random.below(6)});
      arrivals.clear();
      model_.hasArrivals_ = false;
    }
    for (size_t i = known; i < running_.size(); ++i) {
      const Request& request = *running_[i].request;
      running_[i].grid = std::make_unique<CheckedGrid>(world_, request.launch, request.rank);
    }
    ++world_.changes;
    return true;
  }

  Violation takeTurn() {
    Running* chosen = nullptr;
    u32 shares = 0;
    for (Running& running : running_) {
      if (running.grid->violation()) return running.grid->violation();
      if (!running.grid->isStalled() && world_.random.below(shares += running.share) < running.share)
        chosen = &running;
    }
    if (!chosen) {
      if (idle()) return running_[0].grid->deadlock();
      chosen = &running_[idleTurns_ % running_.size()];
    }
    chosen->grid->takeTurn(shares == 0 ? ~0u : 4u << world_.random.below(8));
    if (chosen->grid->violation()) return chosen->grid->violation();
    if (chosen->grid->hasEnded()) {
      chosen->grid->retire();
      Request& request = *chosen->request;
      running_.erase(running_.begin() + (chosen - running_.data()));
      const std::lock_guard<std::mutex> held(model_.lock_);
      request.done = true;
      model_.finished_.notify_all();
    }
    return {};
  }

  // Passes the time while only the host or a timeout can end a wait, and tells whether to call it a deadlock.
  bool idle() {
    const auto now = std::chrono::steady_clock::now();
    if (std::exchange(idleAt_, world_.changes) != world_.changes) {
      idleTurns_ = 0;
      idleSince_ = now;
    }
    if (++idleTurns_ < kTurnsBeforeSleep * running_.size()) return false;
    std::this_thread::sleep_for(20us);
    return now - idleSince_ > kDeadlockAfter && allRanksArePresent({});
  }

  void stop(Violation found) {
    for (Running& running : running_) running.grid.reset();
    const std::lock_guard<std::mutex> held(model_.lock_);
    model_.violation_ = std::move(found);
    model_.broken_ = true;
    model_.finished_.notify_all();
  }

  Model& model_;
  World world_;
  std::vector<Running> running_;
  u64 idleAt_ = 0, idleTurns_ = 0;
  std::chrono::steady_clock::time_point idleSince_;
};

void Model::run(const Launch& launch, u32 rank) {
  Request request{launch, rank};
  std::unique_lock<std::mutex> held(lock_);
  if (broken_) return;
  arrivals_.reserve(arrivals_.size() + 1);
  if (!driven_) {
    const u64 seed = Random(options.seed).next() + Random(drivers_++).next();
    std::thread([model = shared_from_this(), seed] { Driver(*model, seed).run(); }).detach();
    driven_ = true;
  }
  arrivals_.push_back(&request);
  hasArrivals_ = true;
  arrived_.notify_one();
  finished_.wait(held, [&] { return request.done || broken_; });
}

bool Model::note(const Step& step) {
  const std::lock_guard<std::mutex> held(lock_);
  if (std::find(steps_.begin(), steps_.end(), step) == steps_.end()) steps_.push_back(step);
  return step == skipped_;
}

const Step* Model::step(size_t index) {
  const std::lock_guard<std::mutex> held(lock_);
  return index < steps_.size() ? &steps_[index] : nullptr;
}

void Model::trace(const weft_cpu_transfer& transfer) {
  if (!options.traces) return;
  const std::lock_guard<std::mutex> held(lock_);
  transfers_.push_back(transfer);
}

weft_cpu_transfer Model::traced(size_t index) {
  const std::lock_guard<std::mutex> held(lock_);
  return index < transfers_.size() ? transfers_[index] : weft_cpu_transfer{};
}

}  // namespace weft::cpu

using namespace weft::cpu;

struct weft_cpu_model {
  std::shared_ptr<Model> model;
};

weft_cpu_model* weft_cpu_model_new(weft_cpu_model_options options, weft_cpu_step skipped) {
  return new weft_cpu_model{
      std::make_shared<Model>(options, Step{skipped.action, skipped.file, skipped.line})};
}

void weft_cpu_model_free(weft_cpu_model* handle) { delete handle; }

bool weft_cpu_model_run(weft_cpu_model* handle, uint32_t rank, weft_cpu_launch launch, const uint8_t* args,
                        size_t argBytes) {
  try {
    handle->model->run(Launch(launch, args, argBytes), rank);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

weft_cpu_violation weft_cpu_model_violation(weft_cpu_model* handle) {
  const Violation* const found = handle->model->violation();
  if (!found) return {};
  const auto describe = [](const Actor& actor) {
    return weft_cpu_actor{baseName(actor.site.file), actor.site.line, actor.rank, actor.cta, actor.thread};
  };
  return {found->rule, found->detail.c_str(), describe(found->actor), describe(found->other)};
}

weft_cpu_step weft_cpu_model_step(weft_cpu_model* handle, size_t index) {
  const Step* const step = handle->model->step(index);
  return step ? weft_cpu_step{step->action.c_str(), step->file.c_str(), step->line} : weft_cpu_step{};
}

weft_cpu_transfer weft_cpu_model_transfer(weft_cpu_model* handle, size_t index) {
  return handle->model->traced(index);
}

uint64_t weft_cpu_model_failed_transfers(weft_cpu_model* handle) { return handle->model->failedTransfers; }
