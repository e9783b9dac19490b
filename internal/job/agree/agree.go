// Package agree makes the ranks of a group succeed or fail together, one step at a time.
package agree

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/weft-gpu/weft/internal/job/peers"
)

const maxReasonRunes = 2000

// The device layer's errors that still match when another rank reports them.
var (
	ErrUnavailable = errors.New("device unavailable")
	ErrOutOfMemory = errors.New("out of memory")
)

// envelope is one rank's message.
type envelope[T any] struct {
	Value   T
	Failure *failure `json:",omitempty"`
}

type failure struct {
	Reason                   string
	OutOfMemory, Unavailable bool
}

// rankError is the failure of the lowest rank that had one. Its text is the same on every rank.
type rankError struct {
	rank int
	failure
	own error // this rank's failure, if any
}

func (e *rankError) Error() string {
	reason := strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, strings.ReplaceAll(e.Reason, "\n", "; "))
	return fmt.Sprintf("rank %d: %.*s", e.rank, maxReasonRunes, reason)
}

func (e *rankError) Unwrap() error { return e.own }

func (e *rankError) Is(target error) bool {
	return e.OutOfMemory && target == ErrOutOfMemory || e.Unavailable && target == ErrUnavailable
}

type exchangeError struct{ error }

func (e exchangeError) Unwrap() error { return e.error }

// Interrupted reports whether err comes from the exchange itself, so that the ranks agreed on nothing.
func Interrupted(err error) bool {
	_, is := errors.AsType[exchangeError](err)
	return is
}

// WithCause adds why ctx ended to an error that says only that it did.
func WithCause(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); cause != nil && errors.Is(err, ctx.Err()) && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", cause, err)
	}
	return err
}

// Check returns an error for the arguments without which a rank cannot even tell the others.
func Check(ctx context.Context, group peers.Group) error {
	switch {
	case ctx == nil:
		return errors.New("ctx is nil")
	case group == nil:
		return errors.New("group is nil")
	}
	return nil
}

// On returns nil if every rank's own is nil, and otherwise an error that names the lowest rank that failed.
func On(ctx context.Context, group peers.Group, topic string, own error) error {
	_, err := Gather(ctx, group, topic, struct{}{}, own)
	return err
}

// Gather is On that also returns every rank's value, which must survive a trip through JSON.
func Gather[T any](ctx context.Context, group peers.Group, topic string, value T, own error) ([]T, error) {
	values, files, err := Pass(ctx, group, topic, value, nil, own)
	Close(files...)
	return values, err
}

// Pass is Gather that also hands files to the ranks on this host. It closes those, and the caller closes
// the ones that it returns.
func Pass[T any](ctx context.Context, group peers.Group, topic string, value T, files []*os.File, own error) ([]T, [][]*os.File, error) {
	defer Close(files)
	sent, message := envelope[T]{Value: value}, peers.Message{Files: files}
	if own = WithCause(ctx, own); own != nil {
		sent, message.Files = envelope[T]{Failure: &failure{
			Reason:      fmt.Sprintf("%.*s", maxReasonRunes, own),
			OutOfMemory: errors.Is(own, ErrOutOfMemory), Unavailable: errors.Is(own, ErrUnavailable),
		}}, nil
	}
	var err error
	if message.Data, err = json.Marshal(sent); err != nil {
		return nil, nil, exchangeError{err}
	}
	messages, err := group.Exchange(ctx, topic, message)
	if err != nil {
		return nil, nil, exchangeError{errors.Join(err, own)}
	}
	values, received := make([]T, len(messages)), make([][]*os.File, len(messages))
	for rank, m := range messages {
		var part envelope[T]
		if malformed := json.Unmarshal(m.Data, &part); malformed != nil {
			part.Failure = &failure{Reason: fmt.Sprintf("its part in %s is malformed: %v", topic, malformed)}
		}
		if part.Failure != nil && err == nil {
			err = &rankError{group.Label(rank), *part.Failure, own}
		}
		values[rank], received[rank] = part.Value, m.Files
	}
	if err != nil {
		Close(received...)
		return nil, nil, err
	}
	return values, received, nil
}

// Close closes files that only stand for memory, so that a failure to close one loses nothing.
func Close(lists ...[]*os.File) {
	for _, files := range lists {
		for _, file := range files {
			_ = file.Close()
		}
	}
}
