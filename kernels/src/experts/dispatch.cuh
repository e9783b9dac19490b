// Sends each token once to each rank that has an expert of its choice, and lays the tokens that arrive out by
// expert. An expert's rows are in the order of their ranks, tokens and choices.
//
// A sender numbers its own rows for each expert, and sends its totals beside them. So a receiver finds a
// row's place with no atomic, and nothing crosses twice.
#pragma once

#include "src/experts/delivery.cuh"
#include "src/experts/quantise.cuh"

namespace weft::kernels {

class Dispatch : public Delivery {
 public:
  WEFT_FN explicit Dispatch(const weft_args& args) : Delivery(args, 0) {}

  WEFT_FN void begin() {
    beginDelivery();
    if (!sends()) return;
    tokens_ = args_.count != 0 ? Local(args_.count).load<u32>() : args_.tokens;
    eachOfCta(binCount(), [](u32 bin) {
      earlier().set(bin, 0);
      totals().set(bin, 0);
    });
    // Few tokens leave half of the CTAs to the counts. Only one CTA of a group fills the outbox and sends it.
    const u32 tokens = lesser(tokens_, args_.tokens);
    groups_ = Groups(tokens, chunksIn(router_.outbox_bytes) == 1 ? Cta::count() / 2 : 1);
    const u32 run = (tokens + groups_.count() - 1) / groups_.count();
    first_ = lesser(groups_.index() * run, tokens);
    end_ = lesser(first_ + run, tokens);
    readChoices(first_);
  }

  WEFT_FN bool run(Channel& channel) {
    return isInTurn() && (!sends() || send(channel)) && (!receives() || receive(channel));
  }

 private:
  // A sender has a bin for each expert, which counts choices, and then one for each rank, which counts
  // tokens. Each group has a run of the tokens, and needs the counts of those before it.
  WEFT_FN static Table earlier() { return Table(1); }
  WEFT_FN static Table totals() { return Table(2); }
  WEFT_FN u32 binOfRank(u32 rank) const { return ranks() * router_.local_experts + rank; }
  WEFT_FN u32 binCount() const { return binOfRank(ranks()); }

  WEFT_FN bool casts() const { return router_.scale_bytes != 0; }
  WEFT_FN i32 idOf(u32 choice) const { return (Local(args_.ids) + choice * sizeof(i32)).load<i32>(); }
  WEFT_FN Local outboxOf(u32 token) const {
    return Local(router_.outbox) + u64{token} * router_.outbox_bytes;
  }
  WEFT_FN Local dataOf(u32 token) const { return Local(args_.token_data) + u64{token} * router_.row_bytes; }
  WEFT_FN u64 countsAt(u32 sender) const { return router_.counts_at + sender * router_.counts_bytes; }
  WEFT_FN u64 messageAt(u32 sender, u32 slot) const {
    return router_.messages_at + u64{sender * router_.max_tokens + slot} * router_.message_bytes;
  }

  // A choice's key has its expert in the low half. If it is its token's first on a rank, the high half has
  // the rank's bin.
  static constexpr u32 kKeyShift = 16, kSkipped = (1u << kKeyShift) - 1;

  // A sender's entry has these words. The route is that of the choice's message, if it has one of its own.
  enum Word : u32 { kKey, kWeight, kRoute };
  WEFT_FN static Shared wordAt(u32 entry, Word word) { return entryAt(entry) + word * sizeof(u32); }

  WEFT_FN u32 batchFrom(u32 first) const { return lesser(end_ - first, kEntries >> router_.choice_bits); }

  // Calls visit(entry, token, k) for this thread's share of the entries of some tokens.
  template <class Visit>
  WEFT_FN void eachEntry(u32 first, u32 count, Visit visit) const {
    const u32 bits = router_.choice_bits;
    eachOfCta(count << bits, [&](u32 i) { visit(i, first + (i >> bits), i & ((1u << bits) - 1)); });
  }

  WEFT_FN bool send(Channel& channel) {
    Port& port = channel.port;
    if (!require(tokens_ <= args_.tokens, Fault::kTooManyTokens, tokens_)) return false;
    // Every CTA checks every id, so none sends anything if one is bad.
    if (!Cta::all(countChoices())) return false;
    const auto messages = [&](u32 rank) { return totals().get(binOfRank(rank)); };
    if (!casts()) decideLending(args_.token_data, tokens_ * lesser(router_.top_k, ranks()));
    if (Cta::index() == 0 && Cta::rank() == 0)
      (Local(router_.state) + kTokensAt).store(u64{sentBytes().get(ranks() + 1)} << 32 | tokens_);
    WEFT_NO_UNROLL
    for (u32 first = first_;;) {
      const u32 count = batchFrom(first);
      numberChoices(first, count);
      if (groups_.member() == 0) fillOutbox(first, count);
      Cta::sync();
      if (first == first_) {
        beginSending(channel, messages);
        sendCounts(port);
      }
      sendMessages(port, first, count);
      if (first + count == end_) break;
      eachEntry(first, count,
                [&](u32 entry, u32, u32) { tally(earlier(), wordAt(entry, kKey).load<u32>()); });
      readChoices(first += count);
      Cta::sync();
    }
    return endSending(port, messages);
  }

  WEFT_FN u32 keyOf(u32 token, u32 k) const {
    const u32 row = token * router_.top_k, id = idOf(row + k), rank = ownerOf(id);
    bool leads = true;
    u32 next = 0;
    WEFT_NO_UNROLL
    do {
      WEFT_UNROLL
      for (u32 i = 0; i < WEFT_CHOICES_AT_ONCE; ++i, ++next)
        leads &= (idOf(row + lesser(next, k)) - rank * router_.local_experts >= router_.local_experts) |
                 (next >= k);
    } while (next < k);
    return id >= router_.experts ? kSkipped : id | (leads ? binOfRank(rank) << kKeyShift : 0);
  }

  WEFT_FN static void tally(Table bins, u32 key) {
    if (key != kSkipped) bins.add(key & kSkipped, 1);
    if (key > kSkipped) bins.add(key >> kKeyShift, 1);
  }

  WEFT_FN void readChoices(u32 first) const {
    eachEntry(first, batchFrom(first), [&](u32 entry, u32 token, u32 k) {
      if (k >= router_.top_k) return wordAt(entry, kKey).store(kSkipped);
      const u32 weight = (Local(args_.weights) + (token * router_.top_k + k) * sizeof(float)).load<u32>();
      wordAt(entry, kKey).store(u64{weight} << 32 | keyOf(token, k));
    });
  }

  WEFT_FN bool countChoices() const {
    bool valid = true;
    eachEntry(0, tokens_, [&](u32 entry, u32 token, u32 k) {
      if (k >= router_.top_k) return;
      const bool known = token - first_ < batchFrom(first_);
      const u32 key =
          known ? wordAt(entry - (first_ << router_.choice_bits), kKey).load<u32>() : keyOf(token, k);
      const u32 id = key != kSkipped ? key & kSkipped : idOf(token * router_.top_k + k);
      if (WEFT_RARELY(key == kSkipped && id != ~0u))
        valid = watchOf(args_.common).fail(Fault::kBadExpert, id);
      tally(totals(), key);
      if (token < first_) tally(earlier(), key);
      if (Cta::index() == 0 && key != kSkipped && ownerOf(id) != args_.common.rank)
        sentBytes().add(ranks() + 1, 1);
    });
    return valid;
  }

  // The last CTAs begin, since they have the fewest tokens.
  WEFT_FN void sendCounts(Port& port) const {
    using Lanes = Block<1>;
    const u32 local = router_.local_experts,
              parts = (router_.counts_bytes + Lanes::kBytes - 1) / Lanes::kBytes;
    const u32 cta = Cta::count() - 1 - Cta::index(), ctas = (Cta::count() + 1) / 2;
    if (cta >= ctas) return;
    eachPartOfWarp(ranks(), parts, cta, ctas, [&](u32 rank, u32 part) {
      const u32 at = part * Lanes::kBytes,
                units = lesser(router_.counts_bytes - at, Lanes::kBytes) / kUnitBytes;
      Lanes block;
      block.clear();
      block.eachUnit(units, [&](u32 slot, u32 unit) {
        WEFT_UNROLL
        for (u32 i = 0; i < 4; ++i) {
          const u32 word = at / sizeof(u32) + 4 * unit + i;
          block.slots[slot].words[i] =
              word > local ? 0 : totals().get(word == 0 ? binOfRank(rank) : rank * local + word - 1);
        }
      });
      port.sending(block, units, [&] { put(port, rank, countsAt(args_.common.rank) + at, block, units); });
      if (Warp::rank() == 0) sentBytes().add(rank, units * kUnitBytes);
    });
  }

  // A thread for each choice counts those before it in the batch that share a bin with it.
  WEFT_FN void numberChoices(u32 first, u32 count) const {
    eachEntry(first, count, [&](u32 entry, u32 token, u32 k) {
      if (k >= router_.top_k) return;
      const u32 key = wordAt(entry, kKey).load<u32>(), id = key & kSkipped, bin = key >> kKeyShift;
      u32 ordinal = key == kSkipped ? 0 : earlier().get(id), slot = earlier().get(bin);
      WEFT_NO_UNROLL
      for (u32 next = 0; next < entry;) {
        WEFT_UNROLL
        for (u32 i = 0; i < WEFT_CHOICES_AT_ONCE; ++i, ++next) {
          const u32 other = wordAt(next, kKey).load<u32>();
          ordinal += (next < entry) & ((other & kSkipped) == id);
          slot += (next < entry) & (other >> kKeyShift == bin);
        }
      }
      wordAt(entry, kRoute).store(bin == 0 ? kNoRoute : route(bin - binOfRank(0), slot));
      if (groups_.member() != 0) return;
      (outboxOf(token) + k * sizeof(weft_note))
          .store(Unit{key == kSkipped ? ~0u : id, ordinal, wordAt(entry, kWeight).load<u32>(),
                      token * router_.top_k + k});
    });
  }

  WEFT_FN static void copyBytes(Local to, Local from, u32 bytes) {
    WEFT_NO_UNROLL
    for (u32 at = 0; at < bytes; at += Block<1>::kBytes) {
      Block<1> block;
      block.clear();
      block.loadBytes(from + at, lesser(bytes - at, Block<1>::kBytes));
      block.storeBytes(to + at, lesser(bytes - at, Block<1>::kBytes));
    }
  }

  WEFT_FN void fillOutbox(u32 first, u32 count) const {
    if (!casts() && router_.side_bytes == 0) return;
    const u32 blocks = casts() ? (router_.row_bytes + Block<1>::kBytes - 1) / Block<1>::kBytes : 0;
    eachPartOfWarp(count, blocks + 1, 0, 1, [&](u32 item, u32 part) {
      const u32 token = first + item, at = part * Block<1>::kBytes;
      const Local message = outboxOf(token);
      if (part == blocks) {
        return copyBytes(message + router_.side_at, Local(args_.token_side) + u64{token} * router_.side_bytes,
                         router_.side_bytes);
      }
      quantiseBlock(args_.common, dataOf(token), at,
                    lesser(router_.row_bytes - at, Block<1>::kBytes) / kUnitBytes, message + router_.row_at,
                    message + router_.scales_at);
    });
  }

  // A chunk is loaded once, and goes to all of its ranks in one submit.
  WEFT_FN void sendMessages(Port& port, u32 first, u32 count) const {
    const u32 kept = chunksIn(router_.outbox_bytes),
              parts = kept + (casts() || lendsToPeers() ? 0 : chunksIn(router_.row_bytes));
    groups_.eachPart(count, parts, [&](u32 item, u32 part) {
      const bool isRow = part >= kept;
      const u32 token = first + item, index = isRow ? part - kept : part, at = index * Chunk::kBytes;
      const u32 units = unitsOf(index, isRow ? router_.row_bytes : router_.outbox_bytes);
      Chunk chunk;
      chunk.clear();
      chunk.load((isRow ? dataOf(token) : outboxOf(token)) + at, units);
      const auto routeOf = [&](u32 k) {
        return wordAt((item << router_.choice_bits) + k, kRoute).load<u32>();
      };
      const u32 bytes = units * kUnitBytes + (part == 0 && lendsToPeers() ? router_.row_bytes : 0);
      Block<1>::eachUnit(router_.top_k, [&](u32, u32 k) {
        if (routeOf(k) != kNoRoute) sentBytes().add(rankOf(routeOf(k)), bytes);
      });
      port.sending(chunk, units, [&] {
        eachWithRoute(routeOf, [&](u32 to) {
          if (isRow && lendsTo(rankOf(to))) return;
          put(port, rankOf(to), messageAt(args_.common.rank, placeOf(to)) + (isRow ? router_.row_at : 0) + at,
              chunk, units);
        });
      });
    });
  }

  // A warp calls visit(wordOf(k)) for each of a token's choices, unless that is kNoRoute.
  template <class WordOf, class Visit>
  WEFT_FN void eachWithRoute(WordOf wordOf, Visit visit) const {
#if WEFT_CPU
    for (u32 k = 0; k < router_.top_k; ++k) {
      if (wordOf(k) != kNoRoute) visit(wordOf(k));
    }
#else
    const u32 word = Warp::rank() < router_.top_k ? wordOf(Warp::rank()) : kNoRoute;
    WEFT_NO_UNROLL
    for (u32 left = Warp::ballot(word != kNoRoute); left != 0; left &= left - 1)
      visit(Warp::shuffle(word, lowestBit(left)));
#endif
  }

  // A receiver has, for each rank and local expert, the expert's rows from earlier ranks. For each local
  // expert it has the rows, where they start, and where they would without padding. The ranks' messages are
  // numbered in turn.
  WEFT_FN static Table fromEarlier() { return Table(1); }
  WEFT_FN static Table rowCounts() { return Table(2); }
  WEFT_FN static Table starts() { return Table(3); }
  WEFT_FN static Table packedStarts() { return Table(4); }
  WEFT_FN static Table firstMessages() { return Table(0, kRankWords); }

  WEFT_FN bool receive(Channel& channel) {
    if (!awaitInbox(channel, u64{ranks() - 1} * router_.counts_bytes, router_.message_bytes)) return false;
    const u32 local = router_.local_experts;
    addUpCounts();
    Cta::sync();
    if (Warp::index() == 0) placeExperts();
    Cta::sync();
    if (!require(starts().get(local) <= args_.rows, Fault::kTooManyRows, starts().get(local))) return false;
    if (Cta::index() == 0) publishCounts();
    unpack(channel.port);
    return awaitReaders(channel);
  }

  WEFT_FN void addUpCounts() const {
    const u32 local = router_.local_experts;
    eachOfCta(local + 1, [&](u32 word) {
      const Table before = word == 0 ? firstMessages() : fromEarlier();
      const u32 at = word == 0 ? 0 : word - 1, stride = word == 0 ? 1 : local;
      u32 sum = 0;
      WEFT_NO_UNROLL
      for (u32 first = 0; first < ranks(); first += WEFT_BATCH_RANKS) {
        u32 counts[WEFT_BATCH_RANKS];
        WEFT_UNROLL
        for (u32 i = 0; i < WEFT_BATCH_RANKS; ++i)
          counts[i] = inbox(countsAt(lesser(first + i, ranks() - 1)) + word * sizeof(u32)).load<u32>();
        WEFT_UNROLL
        for (u32 i = 0; i < WEFT_BATCH_RANKS; ++i) {
          if (first + i < ranks()) before.set(at + (first + i) * stride, sum);
          sum += first + i < ranks() ? counts[i] : 0;
        }
      }
      word == 0 ? firstMessages().set(ranks(), sum) : rowCounts().set(word - 1, sum);
    });
  }

  // A warp finds where each expert's rows start. Each lane has a run of the experts.
  WEFT_FN void placeExperts() const {
    const u32 local = router_.local_experts, run = (local + Warp::size() - 1) / Warp::size();
    const u32 first = lesser(Warp::rank() * run, local), end = lesser(first + run, local);
    const auto pad = [&](u32 rows) { return (rows + router_.align - 1) & -router_.align; };
    u32 padded = 0, packed = 0;
    WEFT_NO_UNROLL
    for (u32 expert = first; expert < end; ++expert) {
      packed += rowCounts().get(expert);
      padded += pad(rowCounts().get(expert));
    }
    padded = sumOfEarlierLanes(padded);
    packed = sumOfEarlierLanes(packed);
    const u32 last = end + (Warp::rank() == Warp::size() - 1);
    WEFT_NO_UNROLL
    for (u32 expert = first; expert < last; ++expert) {
      const u32 rows = expert < local ? rowCounts().get(expert) : 0;
      starts().set(expert, padded);
      packedStarts().set(expert, packed);
      packed += rows;
      padded += pad(rows);
    }
  }

  WEFT_FN static u32 sumOfEarlierLanes(u32 value) {
    u32 earlier = 0;
    WEFT_UNROLL
    for (u32 distance = 1; distance < Warp::size(); distance *= 2) {
      const u32 other = Warp::shuffleXor(value, distance);
      earlier += Warp::rank() & distance ? other : 0;
      value += other;
    }
    return earlier;
  }

  WEFT_FN void publishCounts() const {
    const u32 local = router_.local_experts;
    eachOfCta(local + 1, [&](u32 expert) {
      if (args_.offsets != 0) (Local(args_.offsets) + expert * sizeof(u32)).store(starts().get(expert));
      if (expert < local) return (Local(args_.counts) + expert * sizeof(u32)).store(rowCounts().get(expert));
      (Local(router_.state) + kRowsAt).store(u64{starts().get(local)} << 32 | packedStarts().get(local));
    });
  }

  // A receiver's entry: where a message's row lies, the choice's row here or kNoRoute, and the message's
  // route.
  struct alignas(kUnitBytes) Arrival {
    u64 source;
    u32 row, from;
  };

  // A message's scales and side payload are one more part.
  WEFT_FN void unpack(Port& port) const {
    const u32 chunks = chunksIn(router_.wire_bytes), parts = chunks + (casts() || router_.side_bytes != 0);
    const auto move = [&](u32, u32 entry, u32 part) {
      const Arrival arrival = entryAt(entry).load<Arrival>();
      const auto rowOf = [&](u32 k) { return entryAt(entry + k).load<Arrival>().row; };
      if (part == chunks) {
        const Local message = inbox(messageAt(rankOf(arrival.from), placeOf(arrival.from)));
        return eachWithRoute(rowOf, [&](u64 row) {
          copyBytes(Local(args_.row_scales) + row * router_.scale_bytes, message + router_.scales_at,
                    router_.scale_bytes);
          copyBytes(Local(args_.row_side) + row * router_.side_bytes, message + router_.side_at,
                    router_.side_bytes);
        });
      }
      const u32 units = unitsOf(part, router_.wire_bytes), at = part * Chunk::kBytes;
      const Source source = Source(arrival.source) + at;
      if (source.isRemote() && !port.fetching([&] { source.fetch<kChunkDepth>(port, 0, units); })) return;
      Chunk chunk;
      chunk.clear();
      source.take(port, chunk, 0, units);
      eachWithRoute(rowOf, [&](u64 row) {
        chunk.store(Local(args_.row_data) + (row * router_.wire_bytes + at), units);
      });
    };
    moveInBatches(
        firstMessages().get(ranks()), router_.choice_bits, parts,
        [&](u32 item, u32 k, bool once) { return arrivalOf(item, k, once); }, move);
  }

  WEFT_FN Arrival arrivalOf(u32 item, u32 k, bool notesOrigin) const {
    if (k >= router_.top_k) return {};
    u32 sender = 0;
    WEFT_NO_UNROLL
    for (u32 next = 1; next < ranks();) {
      WEFT_UNROLL
      for (u32 i = 0; i < WEFT_BATCH_RANKS; ++i, ++next)
        sender += item >= firstMessages().get(lesser(next, ranks()));
    }
    const u32 slot = item - firstMessages().get(sender), local = router_.local_experts;
    const Local message = inbox(messageAt(sender, slot));
    const weft_note note = noteOf(message, k);
    const Source lent = lentBy(sender);
    const Source source = lent.exists() ? lent + u64{note.choice / router_.top_k} * router_.row_bytes
                                        : Source(message + router_.row_at);
    const u32 expert = note.expert - args_.common.rank * local;
    u32 row = kNoRoute;
    if (expert < local) {
      const u32 index = fromEarlier().get(sender * local + expert) + note.ordinal;
      row = starts().get(expert) + index;
      if (notesOrigin)
        originAt(packedStarts().get(expert) + index).store(Origin{row, route(sender, note.choice)});
    }
    return {source.bits(), row, route(sender, slot)};
  }

  // The rank's tokens, and the run of them that this CTA's group sends.
  u32 tokens_ = 0, first_ = 0, end_ = 0;
  Groups groups_{0, 0};
};

}  // namespace weft::kernels
