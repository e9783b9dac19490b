package tuning

import "errors"

// ErrWrongResult reports a candidate whose result was wrong. It is never picked.
var ErrWrongResult = errors.New("wrong result")

// Trial is a call, carried out in one way.
type Trial struct {
	Case
	// Bytes is the size of the longer buffer.
	Bytes  int64
	Choice Choice
}

// Candidate is a choice that can serve a call.
type Candidate struct {
	Choice
	// Predicted is the cost model's time in microseconds, or 0 if there is none.
	Predicted float64
}

// Sample is what was measured of a trial.
type Sample struct {
	Trial
	// Microseconds is the median of so many Repeats. A wrong result has none.
	Microseconds float64
	Repeats      int
}

// Timed is a choice with its median time in microseconds.
type Timed struct {
	Choice
	Microseconds float64
}

// Comparison is three choices for one call, timed side by side.
type Comparison struct {
	Case
	Bytes int64
	// Between is set for a size between two of the options' sizes.
	Between bool
	// Best is the fastest that an unpruned search found, or one of the other two.
	Tuned, Untuned, Best Timed
}
