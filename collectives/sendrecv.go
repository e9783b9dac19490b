package collectives

import (
	"errors"
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives/internal/engine"
	"github.com/weft-gpu/weft/internal/device"
)

// Send sends src, bit for bit, to another rank, whose next [Comm.Recv] from this one must have the same
// dtype and length. No third rank takes part.
//
// It only enqueues, as [Comm.AllReduce] does. The call finishes on s only once the receiver has begun its
// own, and the rank's later calls wait for it, so two ranks that both send first need [Comm.SendRecv].
// Once it has finished, src may be overwritten.
//
// Transfers have one algorithm and protocol, whatever the communicator forces, and refuse every option so far.
func (c *Comm) Send(s *cftdev.Stream, src cftdev.Buffer, to int, options ...CallOption) error {
	return c.transfer("Send", s, sending(src, to), side{}, options)
}

// Recv fills dst from another rank's next [Comm.Send] to this one. It only enqueues, as [Comm.AllReduce] does.
func (c *Comm) Recv(s *cftdev.Stream, dst cftdev.Buffer, from int, options ...CallOption) error {
	return c.transfer("Recv", s, side{}, receiving(dst, from), options)
}

// SendRecv is a [Comm.Send] and a [Comm.Recv] that run side by side, so that neither waits for the other.
// They may differ in peer, dtype and length, and each peer may answer with either form. dst and src do not overlap.
//
// In a communicator of several domains the two advance together: see docs/domains.md.
//
// If from and to are both this rank it copies src to dst, which then have the same dtype and length and may
// be the same buffer. It only enqueues, as [Comm.AllReduce] does.
func (c *Comm) SendRecv(s *cftdev.Stream, dst cftdev.Buffer, from int, src cftdev.Buffer, to int, options ...CallOption) error {
	return c.transfer("SendRecv", s, sending(src, to), receiving(dst, from), options)
}

// side is a send or a receive, with the names that errors give its parts. The zero side is one that the call does not have.
type side struct {
	engine.Side
	bufferName, peerName string
}

func sending(src cftdev.Buffer, to int) side {
	return side{engine.Side{Buffer: device.Buffer(src), Peer: to}, "src", "to"}
}

func receiving(dst cftdev.Buffer, from int) side {
	return side{engine.Side{Buffer: device.Buffer(dst), Peer: from}, "dst", "from"}
}

func (sd *side) exists() bool { return sd.bufferName != "" }

func (c *Comm) transfer(name string, s *cftdev.Stream, out, in side, options []CallOption) error {
	err := refuseOptions(options)
	if err == nil {
		err = c.enqueueTransfer((*device.Stream)(s), out, in)
	}
	if err != nil {
		return c.refuse(name, err)
	}
	return nil
}

func (c *Comm) enqueueTransfer(s *device.Stream, out, in side) error {
	if err := c.beginCall(s, out.peerOrNone(), in.peerOrNone()); err != nil {
		return err
	}
	defer c.health.Turn.Unlock()
	paired := out.exists() && in.exists()
	copies := paired && out.Peer == c.rank && in.Peer == c.rank
	for _, sd := range [...]*side{&in, &out} {
		if !sd.exists() {
			sd.Peer = c.rank
		} else if err := c.checkSide(sd, copies); err != nil {
			return err
		}
	}
	if paired {
		if err := checkPaired(in.Buffer, out.Buffer, copies); err != nil {
			return err
		}
	}
	c.health.Stream.Store(s)
	if err := c.launcher.EnqueueSendRecv(s, out.Side, in.Side); err != nil {
		return err
	}
	c.record(&entry{send: out.transfer(), receive: in.transfer()})
	return nil
}

func (sd *side) peerOrNone() int {
	if !sd.exists() {
		return -1
	}
	return sd.Peer
}

func (sd *side) transfer() transfer {
	return transfer{sd.exists(), sd.Peer, int64(sd.Buffer.Len()), sd.Buffer.DType()}
}

func (c *Comm) checkSide(sd *side, copies bool) error {
	switch err := sd.Buffer.Check(c.device); {
	case err != nil:
		return fmt.Errorf("%s: %w", sd.bufferName, err)
	case sd.Peer < 0 || sd.Peer >= c.Size():
		return fmt.Errorf("%s is %d: want a rank from 0 to %d", sd.peerName, sd.Peer, c.Size()-1)
	case sd.Peer == c.rank && !copies:
		return fmt.Errorf("%s is %d, this rank: only a SendRecv that names it as both peers can reach it", sd.peerName, sd.Peer)
	}
	return nil
}

func checkPaired(dst, src device.Buffer, copies bool) error {
	switch {
	case copies && (dst.DType() != src.DType() || dst.Len() != src.Len()):
		return fmt.Errorf("dst is %d x %v and src is %d x %v: want the same, to copy within a rank",
			dst.Len(), dst.DType(), src.Len(), src.DType())
	case dst.Len() == 0 || src.Len() == 0 || copies && dst.Ptr() == src.Ptr():
		return nil
	case overlaps(dst, src):
		return errors.New("dst and src overlap")
	}
	return nil
}
