// From the last layer's rows to each sequence's next token.
#pragma once

#include "grid.cuh"

struct Pick {
  Values y;
  Inputs x;
  Span<const u32> lasts;  // each sequence's last row, or kNone
  u32 width;
};

WEFT_KERNEL(pick_rows, Pick, 128, 1) {
  EACH_THREAD(i, args.y.size()) {
    const u32 last = args.lasts.load(i / args.width);
    set(args.y, i, last == kNone ? 0 : get(args.x, last * args.width + i % args.width));
  }
}

struct Sample {
  Span<i32> next;
  Span<float> scores;        // room for each sequence's
  Span<const float> logits;  // for each rank, `share` for each sequence
  Span<const float>
      settings;  // for each sequence: temperature, top k, top p, penalty, and a number in [0, 1)
  Span<const u32> lasts, rows, history;
  u32 vocabulary, share, context;
};

// The largest number below 2^bits that passes a test, which all smaller ones pass too.
template <class Test>
WEFT_FN u32 largest(u32 bits, Test passes) {
  u32 found = 0;
  for (u32 bit = 1u << (bits - 1); bit != 0; bit /= 2) found |= passes(found | bit) ? bit : 0;
  return found;
}

// A CTA draws one sequence's token, or -1 if its logits are not finite. Each thread keeps to the same tokens
// throughout. Bisection takes the place of a sort and of a running sum.
WEFT_KERNEL(sample, Sample, 1024, 1) {
  const u32 sequences = args.next.size(), vocabulary = args.vocabulary;
  EACH_CTA(s, sequences) {
    if (args.lasts.load(s) == kNone) continue;
    const Row row(args.rows, args.lasts.load(s));
    const Span<const float> settings = rowOf(args.settings, s, 5);
    const float temperature = settings.load(0), topK = settings.load(1), topP = settings.load(2);
    const float penalty = settings.load(3), random = settings.load(4);
    const Span<float> scores = rowOf(args.scores, s, vocabulary);
    const auto logit = [&](u32 i) {
      return args.logits.load((i / args.share * sequences + s) * args.share + i % args.share);
    };
    const auto eachScore = [&](u32 end, auto use) {
      eachLoaded(Cta::rank(), Cta::size(), end, [&](u32 i) { return scores.load(i); }, use);
    };

    eachLoaded(Cta::rank(), Cta::size(), vocabulary, logit, [&](u32 i, float x) { scores.store(i, x); });
    EACH(position, 0, 1, penalty == 1 ? 0 : row.position + 1) {
      const u32 i = args.history.load(u64{row.slot} * args.context + position);
      if (i % Cta::size() == Cta::rank())
        scores.store(i, logit(i) < 0 ? logit(i) * penalty : logit(i) / penalty);
    }
    float best = kLowest;
    u32 token = kNone;
    bool finite = true;
    eachScore(vocabulary, [&](u32 i, float score) {
      finite &= math::abs(score) < -kLowest;
      if (score > best) best = score, token = i;
    });
    const float top = acrossCta(best, Greater{});
    token = acrossCta(best == top ? token : kNone, Lesser{});

    if (!Cta::all(finite)) {
      token = kNone;
    } else if (temperature > 0) {
      eachScore(vocabulary, [&](u32 i, float x) { scores.store(i, math::exp((x - top) / temperature)); });
      // Odds are from 0 to 1, so their bits have the same order as they do, and lie below 2^30.
      const auto total = [&](u32 least, u32 end, bool counting) {
        float sum = 0;
        eachScore(end, [&](u32, float x) { sum += bitCast<u32>(x) < least ? 0 : counting ? 1 : x; });
        return acrossCta(sum, Plus{});
      };
      u32 least = 0;
      if (topK > 0) least = largest(30, [&](u32 bits) { return total(bits, vocabulary, true) >= topK; });
      if (topP < 1) {
        const float wanted =
            math::max(topP * total(least, vocabulary, false), 1.0f);  // The best has odds of 1.
        least = largest(30, [&](u32 bits) { return total(bits, vocabulary, false) >= wanted; });
      }
      const float drawn = random * total(least, vocabulary, false);
      token = largest(20, [&](u32 end) { return end < vocabulary && total(least, end, false) <= drawn; });
    }
    if (Cta::rank() == 0) args.next.store(s, static_cast<i32>(token));
  }
}
