// A step's waits and signals. Deliveries may be counted, or carried by packets; everything else is a
// fence and a signal.
#pragma once

#include "src/protocols/counters.cuh"
#include "src/protocols/program.cuh"

namespace weft::kernels {

// One taking of a step.
struct Turn {
  u32 pass, round, index;
  bool checksHeaders;
};

// All of the bytes that a step waits for.
WEFT_FN u64 awaitedBytes(const Step& step) {
  u64 bytes = 0;
  WEFT_NO_UNROLL
  for (u32 i = 0; i < step.waitCount(); ++i) {
    const Word wait = (step.waits() + i).word();
    if (wait.kind() == WEFT_PIECE) bytes += roundToUnits(wait.bytes);
  }
  return bytes;
}

// A CTA vote must follow. The last threads wait, while the first may still be fencing the step before.
WEFT_FN bool awaitSignals(const Channel& channel, const Step& step, u32 round) {
  WEFT_NO_UNROLL
  for (u32 i = Cta::size() - 1 - Cta::rank(); i < step.waitCount(); i += Cta::size()) {
    const Word wait = (step.waits() + i).word();
    const bool isCredit = wait.kind() == WEFT_CREDIT;
    if (round < wait.back()) continue;
    if (wait.kind() == WEFT_PIECE) {
      // One thread waits for all of the pieces that share a counter, which are the step's first waits.
      const Counters counters(channel);
      const bool shared = counters.areShared();
      if (shared && i != 0) continue;
      const u32 index = counters.indexOf(wait.peer(), round, step.has(WEFT_STEP_AWAITS_LATE));
      if (!counters.await(index, shared ? awaitedBytes(step) : roundToUnits(wait.bytes),
                          shared ? kNoRank : wait.peer()))
        return false;
    } else if (wait.peer() != channel.args.rank) {
      const u32 pass = round - wait.back() + wait.lag(channel.args);
      if (!channel.awaitSignal(isCredit ? WEFT_CREDIT_AT : WEFT_SIGNAL_AT, wait.peer(), pass, wait.a()))
        return false;
    } else if (isCredit) {
      releaseToPeers();
    } else {
      releaseTransfers();
    }
    if (isCredit) {
      acquireFromPeers();
    } else {
      acquireTransfers();
    }
  }
  return true;
}

// Where a step's deliveries are counted, as an offset in each receiver's endpoint.
WEFT_FN u32 counterOf(const Channel& channel, const Step& step, u32 round) {
  const Counters counters(channel);
  return counters.offsetOf(counters.indexOf(channel.args.rank, round, step.has(WEFT_STEP_SENDS_LATE)));
}

// How many of a list of signals some round will wait for.
WEFT_FN u32 signalsDue(const Channel& channel, Cursor list, u32 count, u32 round) {
  return count != 0 && round + list.word().back() < channel.args.rounds ? count : 0;
}

// The functions below follow a CTA sync. A transfer of theirs that fails has recorded its fault, which the
// next wait or the end of the kernel finds.

// afterRelease says that the first warp has just released its transfers.
WEFT_FN void giveCredits(Channel& channel, const Step& step, const Turn& turn, bool afterRelease) {
  const u32 credits = signalsDue(channel, step.credits(), step.creditCount(), turn.round);
  if (credits == 0 || Warp::index() != 0) return;
  releaseToPeersToo(afterRelease);
  channel.post(
      credits, [&](u32 i) { return channel.signalTo(WEFT_CREDIT_AT, (step.credits() + i).word().peer()); },
      turn.pass, turn.index);
}

WEFT_FN bool giveSignals(Channel& channel, const Step& step, const Turn& turn) {
  const u32 signals = signalsDue(channel, step.signals(), step.signalCount(), turn.round);
  const auto to = [&](u32 i) { return channel.signalTo(WEFT_SIGNAL_AT, (step.signals() + i).word().peer()); };
  if (signals != 0 && !channel.signal(signals, to, turn.pass, turn.index)) return false;
  if (step.countedCount() != 0 && Warp::index() == 0) {
    const u32 counter = counterOf(channel, step, turn.round);
    channel.port.settleCounts(
        step.countedCount(), [&](u32 i) { return channel.at((step.counted() + i).word().peer(), counter); },
        [&](u32 i) { return roundToUnits((step.counted() + i).word().bytes); });
  }
  giveCredits(channel, step, turn, (signals | step.countedCount()) != 0);
  return true;
}

}  // namespace weft::kernels
