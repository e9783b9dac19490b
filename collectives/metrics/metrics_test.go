package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/metrics"
)

func TestAScrapeCountsTheRanksOfThatMoment(t *testing.T) {
	d, err := cftdev.Open("cpu")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	s, err := d.NewStream()
	require.NoError(t, err)
	x, err := d.Alloc(cftdev.Int32, 10)
	require.NoError(t, err)

	comms := []*collectives.Comm{nil}
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(metrics.NewCollector(func() []*collectives.Comm { return comms })))
	scrape := func() (series []string) {
		reply := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/", nil))
		require.Equal(t, http.StatusOK, reply.Code, reply.Body)
		for line := range strings.Lines(reply.Body.String()) {
			if line[0] != '#' {
				series = append(series, strings.TrimSpace(line))
			}
		}
		return series
	}
	assert.Empty(t, scrape())

	for _, name := range []string{"twin", "twin", "a\"\n\xff"} {
		made, err := collectives.NewLocal(t.Context(), []*cftdev.Device{d}, collectives.WithName(name), collectives.WithMaxCTAs(1))
		require.NoError(t, err)
		comms = append(comms, made...)
	}
	for _, c := range comms[1:3] {
		require.NoError(t, c.AllReduce(s, x, x, collectives.Sum))
		require.NoError(t, c.Wait(t.Context(), s))
	}
	require.Error(t, comms[3].Send(s, x, 5))
	comms[1].Abort(nil)
	assert.ElementsMatch(t, []string{
		`weft_calls_total{communicator="twin",operation="AllReduce",rank="0"} 2`,
		`weft_bytes_total{communicator="twin",operation="AllReduce",rank="0"} 80`,
		`weft_refused_calls_total{communicator="twin",rank="0"} 0`,
		`weft_refused_calls_total{communicator="a\"\n�",rank="0"} 1`,
		`weft_up{communicator="twin"} 0`,
		`weft_up{communicator="a\"\n�"} 1`,
	}, scrape())
}
