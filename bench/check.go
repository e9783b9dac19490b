package bench

import (
	"bytes"
	"context"
	"errors"

	"github.com/weft-gpu/weft/cftdev"
)

const (
	// poison reads as NaN in every float type.
	poison = 0xff
	// chunkBytes bounds the host memory that a rank checks with.
	chunkBytes = 4 << 20
)

// check makes one call per round on fresh data, in the launch mode that is
// timed, and counts the wrong elements of all ranks. It makes a single call
// because a second one could repair the first one's output.
func (d *driver) check(ctx context.Context, m mode) (wrong int, err error) {
	single := &loop{mode: m, calls: 1}
	defer func() { err = errors.Join(err, single.close()) }()
	if err := d.capture(ctx, single); err != nil {
		return 0, err
	}
	for range d.w.Checks {
		d.rounds++
		n, err := d.checkRound(ctx, single, newPattern(d.w, d.rounds))
		if err != nil {
			return 0, err
		}
		wrong += n
	}
	return wrong, nil
}

func (d *driver) checkRound(ctx context.Context, single *loop, p *pattern) (int, error) {
	ctx, cancel := d.w.withTimeout(ctx)
	defer cancel()
	poisonTile := bytes.Repeat([]byte{poison}, 1<<16)
	wrong := make([]int, len(d.team.ranks))
	for _, step := range []func(context.Context, *rank) error{
		func(ctx context.Context, r *rank) error {
			dst, src := d.arenas[r.index].raw.place(d.w, r.index, single.mode, 0)
			if err := errors.Join(fill(r, dst, poisonTile), fill(r, src, p.inputs[r.index])); err != nil {
				return err
			}
			return r.stream.Sync(ctx)
		},
		func(ctx context.Context, r *rank) error {
			if err := d.launch(ctx, r, single); err != nil {
				return err
			}
			return d.library.wait(ctx, r)
		},
		func(ctx context.Context, r *rank) (err error) {
			dst, _ := d.arenas[r.index].raw.place(d.w, r.index, single.mode, 0)
			wrong[r.index], err = verify(ctx, r, dst, p, single.mode)
			return err
		},
	} {
		if err := d.team.each(ctx, step); err != nil {
			return 0, err
		}
	}
	total := 0
	for _, n := range wrong {
		total += n
	}
	return total, nil
}

// fill repeats tile over dst, doubling the filled part with each copy.
func fill(r *rank, dst cftdev.Buffer, tile []byte) error {
	filled := min(len(tile), dst.Len())
	if filled == 0 {
		return nil
	}
	err := cftdev.Upload(r.stream, dst.Slice(0, filled), tile[:filled])
	for err == nil && filled < dst.Len() {
		n := min(filled, dst.Len()-filled)
		err = cftdev.Copy(r.stream, dst.Slice(filled, filled+n), dst.Slice(0, n))
		filled += n
	}
	return err
}

func verify(ctx context.Context, r *rank, output cftdev.Buffer, p *pattern, m mode) (wrong int, err error) {
	if r.host == nil {
		r.host = make([]byte, chunkBytes)
	}
	for _, s := range p.expected(r.index, m) {
		step := chunkBytes / len(s.tile) * len(s.tile)
		for at := 0; at < s.length; at += step {
			if ctx.Err() != nil {
				return 0, context.Cause(ctx)
			}
			chunk, from := r.host[:min(step, s.length-at)], s.offset+at
			if err := cftdev.Download(r.stream, chunk, output.Slice(from, from+len(chunk))); err != nil {
				return 0, err
			}
			wrong += p.countWrong(chunk, s.tile)
		}
	}
	return wrong, nil
}
