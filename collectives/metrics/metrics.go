// Package metrics gives Prometheus the counts of communicators. It is apart from package collectives, so that
// only programs which import it link Prometheus's client.
//
//	weft_calls_total{communicator,rank,operation}   Stats.Operations' calls
//	weft_bytes_total{communicator,rank,operation}   and their bytes
//	weft_refused_calls_total{communicator,rank}     Stats.Refused
//	weft_up{communicator}                           0 once it has failed or a rank has closed, else 1
//
// communicator is the name from [collectives.WithName], and rank is [collectives.Comm.JobRank]. Communicators with
// the same name count as one.
package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weft-gpu/weft/collectives"
)

var (
	byOperation = []string{"communicator", "rank", "operation"}

	calls   = prometheus.NewDesc("weft_calls_total", "Calls enqueued. One in a graph counts once, however often it is replayed.", byOperation, nil)
	bytes   = prometheus.NewDesc("weft_bytes_total", "Bytes in the longer buffer of those calls.", byOperation, nil)
	refused = prometheus.NewDesc("weft_refused_calls_total", "Calls that returned an error, and enqueued nothing.", byOperation[:2], nil)
	up      = prometheus.NewDesc("weft_up", "1 until the communicator fails or closes.", byOperation[:1], nil)
)

// NewCollector returns a collector of the ranks that comms returns. Each scrape calls comms, on a goroutine of its own, so a program
// that shrinks or grows returns its latest ranks. Nil ones are left out. Neither NewCollector nor a scrape blocks.
func NewCollector(comms func() []*collectives.Comm) prometheus.Collector { return collector(comms) }

type collector func() []*collectives.Comm

func (collector) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{calls, bytes, refused, up} {
		to <- desc
	}
}

type rankLabels struct{ communicator, rank string }

type operationLabels struct {
	rankLabels
	operation string
}

// Collect merges ranks with the same labels, since Prometheus fails a scrape that repeats a series.
func (comms collector) Collect(to chan<- prometheus.Metric) {
	used, refusals, health := map[operationLabels]collectives.Usage{}, map[rankLabels]uint64{}, map[string]float64{}
	for _, c := range comms() {
		if c == nil {
			continue
		}
		stats, own := c.Stats(), rankLabels{strings.ToValidUTF8(c.Name(), "\uFFFD"), strconv.Itoa(c.JobRank())}
		for operation, usage := range stats.Operations {
			labels := operationLabels{own, operation}
			used[labels] = collectives.Usage{Calls: used[labels].Calls + usage.Calls, Bytes: used[labels].Bytes + usage.Bytes}
		}
		refusals[own] += stats.Refused
		if _, seen := health[own.communicator]; stats.Err != nil {
			health[own.communicator] = 0
		} else if !seen {
			health[own.communicator] = 1
		}
	}
	for l, usage := range used {
		to <- prometheus.MustNewConstMetric(calls, prometheus.CounterValue, float64(usage.Calls), l.communicator, l.rank, l.operation)
		to <- prometheus.MustNewConstMetric(bytes, prometheus.CounterValue, float64(usage.Bytes), l.communicator, l.rank, l.operation)
	}
	for l, count := range refusals {
		to <- prometheus.MustNewConstMetric(refused, prometheus.CounterValue, float64(count), l.communicator, l.rank)
	}
	for communicator, value := range health {
		to <- prometheus.MustNewConstMetric(up, prometheus.GaugeValue, value, communicator)
	}
}
