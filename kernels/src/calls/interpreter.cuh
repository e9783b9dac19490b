// Carries out one rank's part of any plan. Each CTA is a channel: in every round it takes one piece of
// every slice through all of the plan's steps, in step with the same CTA of the other ranks.
#pragma once

#include "src/frame/execute.cuh"
#include "src/protocols/offloading.cuh"
#include "src/protocols/packets.cuh"
#include "src/protocols/reducing.cuh"
#include "src/reduce/reducers.cuh"

namespace weft::kernels {

// Protocol is Packets or Tiles.
template <class Protocol>
class Interpreter : public DefaultBody {
 public:
  using Args = weft_group_args;

  WEFT_FN explicit Interpreter(const weft_args& args) { Program::resolve(args, 0); }

  WEFT_FN static bool isDirect(const weft_args& args) {
    return Protocol::kMayBeDirect && args.flags & WEFT_DIRECT;
  }

  WEFT_FN bool run(Channel& channel) {
    const weft_args& args = channel.args;
    const Program program(channel.parity());
    for (u32 pass = 0;;) {
      Step step = program.firstStep();
      WEFT_NO_UNROLL
      for (u32 index = 0; index < program.stepCount(); ++index, step = step.next()) {
        const Turn turn{pass, pass - step.lag(args), index, pass == 0 && index == program.checkStep()};
        if (turn.round < args.rounds) {
          if (!Protocol::run(channel, step, turn)) return false;
        } else if (turn.checksHeaders) {
          // Before an earlier step waits for the credits of a peer that is in another call.
          if (!Cta::all(!channel.ownsHeaders() || channel.checkHeaders())) return false;  // redundant: vote
        }
      }
      if (++pass == program.passes(args)) return true;
      Cta::sync();
      Program::resolve(args, pass);
      Cta::sync();
    }
  }
};

}  // namespace weft::kernels
