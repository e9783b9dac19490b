// Package costmodel predicts how long a plan takes on a machine. It chooses where there is no tuning table, and
// prunes the tuner's search. It serves Weft alone, and promises no compatibility.
package costmodel

import (
	"math"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
)

// Launch is how one call carries out its plan.
type Launch struct {
	Protocol tuning.Protocol
	Elements tuning.Elements
	// Specialised is set for a kernel that does not read its plan.
	Specialised bool
	// Submits is set if a warp that sends waits for a round trip, and Counts if the hardware counts bytes.
	Submits, Counts bool
	// SignalsOnce is set if the last CTA to finish signals for all.
	SignalsOnce bool
	// Warps is the most that a CTA has.
	Warps int64
	// Sharing is the most ranks on one device.
	Sharing int
	// In each of its rounds, each CTA takes one piece of every slice.
	CTAs, Rounds, SliceBytes, PieceBytes int64
	// SlotBytes is the room that a piece takes in a mailbox, flags included, and Sets the copies of each mailbox in use.
	SlotBytes, Sets int64
	// BufferBytes is the length of the input and the output together.
	BufferBytes int64
}

// Costs is what a kind of kernel takes. Times are in microseconds and rates in GB/s.
type Costs struct {
	// Launch is paid once, Exchange for each transfer that waits for another, and Step for each step of each round.
	Launch, Exchange, Step float64
	// Signal is paid for each signal and wait, and Crowding for each step and each CTA on the device.
	Signal, Crowding float64
	// Round holds up one CTA in each step of a later round, while the others can use the link.
	Round float64
	// CTARate is how fast one CTA reads and writes, and CacheRate how fast a whole device does so in its cache.
	CTARate, CacheRate float64
	// MemoryRate is that for what misses the cache.
	MemoryRate float64
	// Polling is the share that each rank adds to the cost of a mailbox's bytes.
	Polling float64
}

// Profile is a machine as the cost model sees it. A rate of 0 sets no limit.
type Profile struct {
	// Name is short, and Basis says where the figures come from.
	Name, Basis string
	// Ranks is the size of the machine that the figures are for.
	Ranks int
	// Specialised and Direct are for the packet and bulk kernels that do not read their plan, and the others for
	// the interpreters.
	Specialised, Direct, Packet, Counted, Bulk Costs
	// PerRank is the latency that each rank adds to every call.
	PerRank float64
	// RoundTrip is two link crossings, Issue what a warp spends on a transfer or header to one peer, and MessageBytes what a
	// control message takes of the link. A fitted profile has them in its other costs.
	RoundTrip, Issue, MessageBytes float64
	// A general kernel's steps each take GeneralStep longer, and its CTAs are General times as slow.
	GeneralStep, General float64
	// A device's cache holds CacheBytes of buffers, or MailCacheBytes of mailboxes.
	CacheBytes, MailCacheBytes float64
	// LinkRate is a device's link in one direction, and SwitchRate that when the switch multicasts or reduces.
	// A SwitchRate of 0 says that it does neither.
	LinkRate, SwitchRate float64
	// Counts is set if the hardware counts bytes, and Host for the cpu device. With no LinkRate, all ranks share a device.
	Counts, Host bool
	Margin       Margins
	// PCIe is set if the links have no atomics, and reads are so slow that plans only write.
	PCIe bool
}

// Margins hold, by collective, the share of its time by which a choice must be predicted to beat the size rule.
// A collective that was not timed has 0, and is left to the rule.
type Margins [plan.CollectiveLimit]float64

// Predict returns a call's time in microseconds: its latencies, and then its bytes at the rate of the CTAs, the
// memory or the link, whichever is slowest. It allocates nothing.
func (p *Profile) Predict(w *Work, l *Launch) float64 {
	c := &p.Bulk
	switch {
	case l.Specialised && l.Protocol == tuning.Bulk:
		c = &p.Direct
	case l.Specialised:
		c = &p.Specialised
	case l.Protocol == tuning.Packet:
		c = &p.Packet
	case l.Protocol == tuning.Counted:
		c = &p.Counted
	}
	rounds, steps, sharing := float64(l.Rounds), float64(w.Steps), float64(l.Sharing)
	passes := rounds + w.Fill
	exchange, round := c.Exchange, c.Round
	if l.Protocol == tuning.Counted && l.Counts { // No signal has to wait for the submit, and then cross the link.
		exchange, round = exchange-p.RoundTrip, max(0, round-p.RoundTrip)
	}
	var counts Counts
	if p.RoundTrip > 0 {
		counts = w.Count(l)
	}
	latency := c.Launch + float64(w.Ranks)*p.PerRank + float64(w.Ranks-1)*p.Issue + float64(w.Exchanges)*exchange +
		rounds*(steps*(c.Step+c.Crowding*float64(l.CTAs)*sharing)+float64(w.Signals)*c.Signal)

	flagged := float64(l.SlotBytes) / float64(l.PieceBytes)
	slice := float64(l.SliceBytes)
	piece := min(slice, float64(l.PieceBytes))
	path := piece * passes
	polled := flagged * (1 + c.Polling*float64(w.Ranks))
	ctas := over(path*(float64(w.Busiest.Buffers)+polled*float64(w.Busiest.Mailboxes)), c.CTARate)
	// Each exchange has paid for one round trip. While a warp waits for the others, the rest of its CTA moves bytes.
	stalls := float64(max(0, counts.RoundTrips-int64(w.Exchanges)))*p.RoundTrip + float64(counts.Transfers)*p.Issue
	ctas += (rounds - 1) * steps * round
	stalls += (rounds-1)*steps*round + float64(counts.CTAMessages)*p.Issue

	share := slice * sharing / float64(w.Ranks)
	buffers, mail := share*float64(w.All.Buffers), share*polled*float64(w.All.Mailboxes)
	mailRoom := float64(l.Sets*l.CTAs*l.SlotBytes) * float64(w.Slots) * sharing / float64(w.Ranks)
	// Mailboxes are reused within a round or two, but buffers only in the next call.
	room := mailRoom + float64(l.BufferBytes)*sharing
	missed := buffers*misses(room, p.CacheBytes) +
		share*flagged*float64(w.All.Mailboxes)*misses(mailRoom+(room-mailRoom)*float64(l.Sets)/max(rounds, float64(l.Sets)), p.MailCacheBytes)
	cache, memory := over(buffers+mail, c.CacheRate), over(missed, c.MemoryRate)
	if l.Elements >= tuning.General32 {
		latency, ctas = latency+rounds*steps*p.GeneralStep, ctas*max(1, p.General)
		if p.Host { // Its cores do the arithmetic and the copying alike.
			cache *= max(1, p.General)
		}
	}

	rate := p.LinkRate
	if w.Switched {
		rate = p.SwitchRate
	}
	link := over((slice*flagged*float64(w.Link)+float64(counts.Messages)*p.MessageBytes)*sharing, rate) * passes / rounds
	// The limits overlap, but never perfectly.
	return latency + math.Sqrt(math.Sqrt(fourth(max(ctas, stalls))+fourth(cache)+fourth(memory)+fourth(link)))
}

// misses returns the share of accesses that miss the cache, when they go round so many bytes.
func misses(bytes, cacheBytes float64) float64 {
	if cacheBytes == 0 {
		return 1
	}
	excess := fourth(bytes / cacheBytes)
	return excess / (1 + excess)
}

func over(bytes, gigabytesPerSecond float64) float64 {
	if gigabytesPerSecond == 0 {
		return 0
	}
	return bytes / (1e3 * gigabytesPerSecond)
}

func fourth(x float64) float64 { return x * x * x * x }
