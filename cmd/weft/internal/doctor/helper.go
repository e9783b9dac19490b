package doctor

import (
	"context"
	"os"

	"github.com/weft-gpu/weft/internal/transport"
)

// checkHelper probes fabric in the way that a C library or plugin must.
func (e *exam) checkHelper(ctx context.Context) {
	const name = "helper"
	a := e.onDevices(ctx, request{Probe: probeHelper})
	c := Check{Name: name, Status: Pass, Summary: a.Helper + " probes fabric for a C library or plugin"}
	switch {
	case !a.ended():
		c = a.incompleteCheck(name, fixBug)
	case a.Refusal != "":
		c.Status, c.Summary, c.Details = Warn, "a C library or plugin would not get fabric", []string{a.Refusal}
		c.Fix = "Put this weft command on PATH, or name it with " + transport.HelperVariable + "."
	case a.Helper == "":
		c.Summary = "weft is not on PATH; only a C library or plugin needs that, to get fabric"
	}
	e.add(c)
}

func (w *worker) tryHelper(ctx context.Context, r request, o *outcome) (err error) {
	if err := w.prepare(ctx, r, o); err != nil {
		return err
	}
	if o.Helper, err = transport.FindHelper(); err == nil {
		w.begin(unlimited, "the helper's probe") // It has a limit of its own.
		o.Refusal = errorText(transport.TryHelper(ctx, o.Helper, w.devices(), r.State.Mode))
	} else if os.Getenv(transport.HelperVariable) != "" {
		o.Refusal = err.Error()
	}
	return nil
}
