package rendezvous

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/peers"
)

func dialWhenUp(t *testing.T, at endpoint) (socket net.Conn) {
	require.Eventually(t, func() bool {
		socket, _ = at.dial(t.Context())
		return socket != nil
	}, hung, time.Millisecond)
	t.Cleanup(func() { _ = socket.Close() })
	return socket
}

func assertHangsUp(t *testing.T, socket net.Conn) {
	t.Helper()
	require.NoError(t, socket.SetDeadline(time.Now().Add(hung)))
	_, err := io.Copy(io.Discard, socket)
	assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestStrangersNeitherJoinNorStallAJob(t *testing.T) {
	all := joiners(t, 2, Config{Address: freePort(t), Token: "secret"})
	at := all[0].places[0]
	first := startJoin(within(t, hung), all[0])
	oldest := dialWhenUp(t, at)
	for range spareHandshakes + 10 {
		socket, err := at.dial(t.Context())
		require.NoError(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		_, _ = socket.Write([]byte{22, 3}) // the start of a TLS record
	}
	assertHangsUp(t, oldest)

	garbage := dialWhenUp(t, at)
	_, _ = garbage.Write(bytes.Repeat([]byte{0xff}, 1<<16))
	assertHangsUp(t, garbage)

	_, err := credentials{key: "guess", tls: all[1].tls}.connect(t.Context(), at)
	assert.ErrorIs(t, err, errTokenRefused)

	oversized, err := all[1].rootCredentials().connect(t.Context(), at)
	require.NoError(t, err)
	defer oversized.close()
	_, _ = oversized.Write(frame{kind: kindNote, data: make([]byte, maxNoteBytes+1)}.head(0))
	assertHangsUp(t, oversized.socket)

	assert.NoError(t, await(t, startJoin(within(t, hung), all[1])))
	assert.NoError(t, await(t, first))
}

// scripted is a peer that says what it is given, and records what it hears.
type scripted struct {
	io.Reader
	heard bytes.Buffer
}

func (s *scripted) Write(p []byte) (int, error) { return s.heard.Write(p) }

func TestAProofCannotBeReplayedOrReflected(t *testing.T) {
	c := credentials{key: "the secret token"}
	near, far := net.Pipe()
	var fromDialer, fromListener bytes.Buffer
	type tapped struct {
		io.Reader
		io.Writer
	}
	each(2, func(side int) {
		if side == 0 {
			assert.NoError(t, c.proveAsDialer(tapped{near, io.MultiWriter(near, &fromDialer)}, nil))
		} else {
			assert.NoError(t, c.proveAsListener(tapped{far, io.MultiWriter(far, &fromListener)}, nil))
		}
	})
	assert.NotContains(t, fromDialer.String()+fromListener.String(), c.key)
	assert.ErrorIs(t, c.proveAsListener(&scripted{Reader: &fromDialer}, nil), errUnproven)
	assert.ErrorIs(t, c.proveAsDialer(&scripted{Reader: &fromListener}, nil), errUnproven)

	mirror := &scripted{}
	mirror.Reader = io.MultiReader(bytes.NewReader(freshGreeting()), readerFunc(func(p []byte) (int, error) {
		return copy(p, mirror.heard.Bytes()[len(magic)+nonceBytes:]), nil
	}))
	assert.ErrorIs(t, c.proveAsDialer(mirror, nil), errUnproven)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestAProofCannotBeRelayed(t *testing.T) {
	config, err := throwAwayTLS()
	require.NoError(t, err)
	c := credentials{key: "secret", tls: config}
	dialer, left := net.Pipe()
	right, listener := net.Pipe()
	toDialer, toListener := tls.Server(left, config), tls.Client(right, config)
	each(4, func(party int) {
		switch party {
		case 0:
			_, err := c.handshake(dialer, true)
			assert.ErrorIs(t, err, errTokenRefused)
			assert.NoError(t, dialer.Close())
		case 1:
			_, err := c.handshake(listener, false)
			assert.ErrorIs(t, err, errUnproven)
			assert.NoError(t, listener.Close())
		case 2:
			_, _ = io.Copy(toDialer, toListener)
		case 3:
			_, _ = io.Copy(toListener, toDialer)
		}
	})
}

func TestWithNoTokenAnotherUserIsRefused(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can start a process as another user")
	}
	asNobody := func(ctx context.Context, _ string, args ...string) *exec.Cmd {
		// Another user may be unable to reach the test binary by its path.
		cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return cmd
	}
	j := joiners(t, 2, Config{Address: freshName()}, 1)[0]
	startChild(t, asNobody, role{Size: 2, Address: j.config.Address})
	_, err := j.rootCredentials().handshake(dialWhenUp(t, j.places[0]), true)
	assert.ErrorContains(t, err, "belongs to user 65534")
	_, err = credentials{tls: j.tls}.connect(t.Context(), j.places[0])
	assert.ErrorIs(t, explainEnd(err), errHungUp, "the listener checks too")
}

func FuzzWire(f *testing.F) {
	own := offer{Version: 1, Rank: 1, Size: 2, Settings: []Setting{{"a", "b"}}}
	for _, seed := range []frame{
		note{Offer: &own}.frame(kindNote),
		note{Roster: []offer{own, own}}.frame(kindNote),
		note{Verdict: verdictOf(duplicate(own, own))}.frame(kindNote),
		{kind: kindExchange, topic: "topic", data: []byte("data")},
		{kind: kindDecide, data: encodeRanks([]int{0, 9})},
	} {
		f.Add(append(seed.head(0), seed.data...))
	}
	f.Add(bytes.Repeat([]byte{0xff}, 100))
	f.Add(slices.Concat(freshGreeting(), make([]byte, 32)))
	f.Fuzz(func(t *testing.T, input []byte) {
		const limit = 1 << 12
		if parsed, files, err := readFrame(bytes.NewReader(input), limit); err == nil {
			assert.True(t, bytes.HasPrefix(input, append(parsed.head(files), parsed.data...)))
			assert.LessOrEqual(t, len(parsed.data), limit)
			assert.LessOrEqual(t, files, peers.MaxFiles)
			ranks := decodeRanks(parsed.data, 20)
			assert.Equal(t, ranks, decodeRanks(encodeRanks(ranks), 20))
		}
		if n, err := readNote(bytes.NewReader(input), limit); err == nil {
			if n.Offer != nil {
				assert.Equal(t, compare(own, *n.Offer) == nil, compare(*n.Offer, own) == nil)
			}
			if n.Verdict != nil {
				assert.Error(t, n.Verdict.err())
			}
		}
		c := credentials{key: "secret"}
		assert.Error(t, c.proveAsListener(&scripted{Reader: bytes.NewReader(input)}, nil))
		assert.Error(t, c.proveAsDialer(&scripted{Reader: bytes.NewReader(input)}, nil))
	})
}
