package device

import (
	"context"
	"slices"

	"github.com/weft-gpu/weft/internal/device/backend"
	"github.com/weft-gpu/weft/internal/job/agree"
	"github.com/weft-gpu/weft/internal/job/peers"
)

// Domains gives each rank the lowest rank with which it can share memory. Hosts are in one domain if every
// rank on each has mapped, by fabric handle, memory of the first rank on each other. It is collective.
func Domains(ctx context.Context, d *Device, group peers.Group) ([]int, error) {
	const topic = "the search for NVLink domains"
	if err := agree.Check(ctx, group); err != nil {
		return nil, err
	}
	hosts := make([]int, group.Size())
	for rank := range hosts {
		hosts[rank] = group.Host(rank)
	}
	var beacon backend.Beacon
	err := d.within(func() (err error) {
		if slices.Max(hosts) > 0 {
			beacon, err = d.backend.NewBeacon()
		}
		return err
	})
	var own *backend.FabricHandle
	if beacon != nil {
		defer func() { d.report(beacon.Close()) }()
		own = new(beacon.Handle())
	}
	handles, err := agree.Gather(ctx, group, topic, own, err)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(handles, func(h *backend.FabricHandle) bool { return h != nil }) {
		return hosts, nil
	}
	var reached []int
	for rank, handle := range handles {
		if err == nil && beacon != nil && handle != nil && hosts[rank] == rank && rank != hosts[group.Rank()] {
			var reaches bool
			if reaches, err = beacon.Reaches(*handle); reaches {
				reached = append(reached, rank)
			}
		}
	}
	everyone, err := agree.Gather(ctx, group, topic+": results", reached, err)
	if err != nil {
		return nil, err
	}
	return joinHosts(hosts, everyone), nil
}

// joinHosts puts each host in the first domain that it fits, given the hosts that each rank has reached.
func joinHosts(hosts []int, reached [][]int) []int {
	reaches := func(from, to int) bool {
		for rank, host := range hosts {
			if host == from && !slices.Contains(reached[rank], to) {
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
