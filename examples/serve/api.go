package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	maxBodyBytes = 64 << 10
	// statusClientLeft is nginx's code for it. Only the metrics see it.
	statusClientLeft = 499
)

type request struct {
	Prompt      string  `json:"prompt"`
	Tokens      int     `json:"tokens"`
	Temperature float32 `json:"temperature"`
	Seed        uint64  `json:"seed"`
}

type reply struct {
	Text  string `json:"text,omitempty"`  // JSON's encoder replaces what is not UTF-8.
	Bytes []byte `json:"bytes,omitempty"` // exact, in base64
	Error string `json:"error,omitempty"`
}

type api struct {
	batcher   *batcher
	maxTokens int
	timeout   time.Duration
	replies   *prometheus.CounterVec // by status
}

func (a *api) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /generate", a.serveGenerate)
	mux.HandleFunc("GET /healthz", a.serveHealth)
	mux.Handle("GET /metrics", a.metricsHandler())
	return mux
}

func (a *api) serveGenerate(w http.ResponseWriter, r *http.Request) {
	text, status, err := a.generate(r.Context(), http.MaxBytesReader(w, r.Body, maxBodyBytes))
	answer := reply{Text: string(text), Bytes: text}
	if err != nil {
		answer.Error = err.Error()
	}
	a.replies.WithLabelValues(strconv.Itoa(status)).Inc()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(answer) // It fails only if the client has left.
}

func (a *api) generate(ctx context.Context, body io.Reader) (text []byte, status int, err error) {
	r, err := a.parse(body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, http.StatusRequestEntityTooLarge, fmt.Errorf("the request has more than %d bytes", maxBodyBytes)
	} else if err != nil {
		return nil, http.StatusBadRequest, err
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	s := &sequence{
		text: append(make([]byte, a.batcher.engine.Context), r.Prompt...), // Zeros come before the text, as in training.
		left: r.Tokens, temperature: r.Temperature, random: rand.New(rand.NewPCG(r.Seed, 0)),
	}
	switch err := a.batcher.generate(ctx, s); {
	case err == nil:
		return s.text[len(s.text)-r.Tokens:], http.StatusOK, nil
	case errors.Is(err, errBusy):
		return nil, http.StatusTooManyRequests, err
	case errors.Is(err, context.DeadlineExceeded):
		return nil, http.StatusGatewayTimeout, fmt.Errorf("not done within %v", a.timeout)
	case errors.Is(err, context.Canceled):
		return nil, statusClientLeft, err
	default:
		return nil, http.StatusServiceUnavailable, err
	}
}

func (a *api) parse(body io.Reader) (request, error) {
	r := request{Tokens: min(100, a.maxTokens), Temperature: 0.8, Seed: rand.Uint64()}
	// net/http notices that a client has left only once the body has been read to its end.
	data, err := io.ReadAll(body)
	if err != nil {
		return r, err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(&r); {
	case err != nil:
		return r, fmt.Errorf(`want JSON such as {"prompt": "The ", "tokens": 100}: %w`, err)
	case !json.Valid(data):
		return r, errors.New("want one JSON object, and nothing after it")
	case r.Tokens < 1 || r.Tokens > a.maxTokens:
		return r, fmt.Errorf("tokens is %d: want 1 to %d", r.Tokens, a.maxTokens)
	case r.Temperature < 0 || r.Temperature > 100:
		return r, fmt.Errorf("temperature is %v: want 0 to 100", r.Temperature)
	}
	return r, nil
}

func (a *api) serveHealth(w http.ResponseWriter, _ *http.Request) {
	if err := a.batcher.engine.failure(); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}
