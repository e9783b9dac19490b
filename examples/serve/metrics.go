package main

import (
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

func (a *api) metricsHandler() http.Handler {
	a.replies.WithLabelValues(strconv.Itoa(http.StatusOK)) // This count is shown from the start, as 0.
	registry := prometheus.NewRegistry()
	registry.MustRegister(a.replies, prometheus.CollectorFunc(a.batcher.collect))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}

// collect reads the batcher's and the communicators' own counts at each scrape.
func (b *batcher) collect(metrics chan<- prometheus.Metric) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	send := func(kind prometheus.ValueType, name, help string, value uint64, labels prometheus.Labels) {
		metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), kind, float64(value))
	}
	send(counter, "serve_tokens_total", "Bytes generated.", b.tokens.Load(), nil)
	send(counter, "serve_steps_total", "Batches run, each by one graph replay on every rank.", b.steps.Load(), nil)
	send(gauge, "serve_running_requests", "Requests in the batch.", uint64(b.rows.Load()), nil)
	send(gauge, "serve_queued_requests", "Requests that wait for a place in the batch.", uint64(len(b.queue)), nil)
	for rank, s := range b.engine.shards {
		for operation, usage := range s.comm.Stats().Operations {
			labels := prometheus.Labels{"rank": strconv.Itoa(rank), "operation": operation}
			send(counter, "weft_calls_total", "Collectives enqueued. One in a graph counts once, however often it is replayed.", usage.Calls, labels)
			send(counter, "weft_bytes_total", "Bytes in those collectives.", usage.Bytes, labels)
		}
	}
	var up uint64
	if b.engine.failure() == nil {
		up = 1
	}
	send(gauge, "weft_up", "1 until the communicator fails.", up, nil)
}
