package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
)

// reach is the first ranks of the hosts that a rank has reached, and the first refusal that it met.
type reach struct {
	Hosts   []int
	Refusal string
}

// note keeps a refusal, and returns any other error.
func (r *reach) note(doing string, err error) error {
	if !errors.Is(err, backend.ErrRefused) {
		return err
	}
	r.Refusal = cmp.Or(r.Refusal, fmt.Sprintf("could not %s (%v)", doing, err))
	return nil
}

// Domains gives each rank the lowest rank with which it can share memory. Hosts are in one domain if every
// rank on each has mapped, by fabric handle, memory of the first rank on each other. It is collective.
// If the driver refused a fabric handle on a GPU that claims them, refusal names the lowest such rank and the cause.
func Domains(ctx context.Context, d *Device, group peers.Group) (lowest []int, refusal string, err error) {
	const topic = "the search for NVLink domains"
	if err := agree.Check(ctx, group); err != nil {
		return nil, "", err
	}
	hosts := make([]int, group.Size())
	for rank := range hosts {
		hosts[rank] = group.Host(rank)
	}
	var beacon backend.Beacon
	var found reach
	err = d.within(func() (err error) {
		if slices.Max(hosts) > 0 {
			beacon, err = d.backend.NewBeacon(ctx.Err)
		}
		return found.note("offer memory to other hosts", err)
	})
	var own *backend.FabricHandle
	if beacon != nil {
		defer func() { d.report(beacon.Close()) }()
		own = new(beacon.Handle())
	}
	handles, err := agree.Gather(ctx, group, topic, own, err)
	if err != nil || slices.Max(hosts) == 0 {
		return hosts, "", err
	}
	for rank, handle := range handles {
		if err == nil && beacon != nil && handle != nil && hosts[rank] == rank && rank != hosts[group.Rank()] {
			if err = beacon.Reach(*handle); err == nil {
				found.Hosts = append(found.Hosts, rank)
			}
			err = found.note(fmt.Sprintf("map the memory of rank %d", group.Label(rank)), err)
		}
	}
	everyone, err := agree.Gather(ctx, group, topic+": results", found, err)
	if err != nil {
		return nil, "", err
	}
	if rank := slices.IndexFunc(everyone, func(r reach) bool { return r.Refusal != "" }); rank >= 0 {
		refusal = fmt.Sprintf("rank %d %.500s", group.Label(rank), strings.ReplaceAll(everyone[rank].Refusal, "\n", "; "))
	}
	return joinHosts(hosts, everyone), refusal, nil
}

// joinHosts puts each host in the first domain that it fits, given the hosts that each rank has reached.
func joinHosts(hosts []int, reached []reach) []int {
	reaches := func(from, to int) bool {
		for rank, host := range hosts {
			if host == from && !slices.Contains(reached[rank].Hosts, to) {
				return false
			}
		}
		return true
	}
	domains := make([]int, len(hosts))
	var members [][]int // the hosts of each domain
	for rank, host := range hosts {
		if host != rank {
			domains[rank] = domains[host]
			continue
		}
		fit := slices.IndexFunc(members, func(domain []int) bool {
			return !slices.ContainsFunc(domain, func(other int) bool { return !reaches(host, other) || !reaches(other, host) })
		})
		if fit < 0 {
			fit, members = len(members), append(members, nil)
		}
		members[fit] = append(members[fit], host)
		domains[rank] = members[fit][0]
	}
	return domains
}
