package rendezvous

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"time"
)

const (
	magic            = "weft-rdv"
	nonceBytes       = 32
	handshakeTimeout = 10 * time.Second
	// maxUnprovenBytes is all that is read from a peer before it has proved itself.
	maxUnprovenBytes = 16 << 10
)

var (
	errTokenRefused = errors.New("the token was refused: it must be the same on every rank")
	errUnproven     = errors.New("the other side does not hold the job's token")
	errOtherJob     = errors.New("another job is there")
	errNotWeft      = errors.New("the other side is not a Weft job")
)

// channel is a connection to a proven peer. Closing it closes the socket, since closing TLS can block.
type channel struct {
	io.ReadWriter
	socket net.Conn
}

func (c *channel) close() { _ = c.socket.Close() }

// credentials are what one side of a handshake needs.
type credentials struct {
	key      string
	sameUser bool
	// bareUnix leaves TLS off Unix sockets, so that they can carry files. The proof then covers the listener's
	// name, so it is safe only for names that were learnt through a trusted path while their owners held them.
	bareUnix bool
	tls      *tls.Config
}

// throwAwayTLS encrypts with a certificate that nobody checks. The peers authenticate each other afterwards, with an HMAC
// that covers the TLS session's keys.
func throwAwayTLS() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		InsecureSkipVerify:     true,
		SessionTicketsDisabled: true,
	}, err
}

// limitedConn fails once its allowance has been read.
type limitedConn struct {
	net.Conn
	allowance int
}

func (c *limitedConn) Read(p []byte) (int, error) {
	if c.allowance == 0 {
		return 0, errNotWeft
	}
	n, err := c.Conn.Read(p[:min(len(p), c.allowance)])
	c.allowance -= n
	return n, err
}

// handshake has both sides prove the key. It leaves a deadline on the socket, for the first notes.
func (c credentials) handshake(socket net.Conn, dialing bool) (*channel, error) {
	if err := socket.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return nil, err
	}
	prove, secure, listener := c.proveAsListener, tls.Server, socket.LocalAddr()
	if dialing {
		prove, secure, listener = c.proveAsDialer, tls.Client, socket.RemoteAddr()
	}
	if local, ok := socket.(*net.UnixConn); ok {
		if c.sameUser {
			if err := requireSameUser(local); err != nil {
				return nil, err
			}
		}
		if c.bareUnix {
			return &channel{socket, socket}, prove(socket, []byte(listener.String()))
		}
	}
	limited := &limitedConn{socket, maxUnprovenBytes}
	session := secure(limited, c.tls)
	if err := session.Handshake(); err != nil {
		return nil, err
	}
	state := session.ConnectionState()
	binding, err := state.ExportKeyingMaterial("EXPERIMENTAL "+magic, nil, sha256.Size)
	if err != nil {
		return nil, err
	}
	err = prove(session, binding)
	limited.allowance = math.MaxInt
	return &channel{session, socket}, err
}

func (c credentials) proof(role byte, challenge, response, binding []byte) []byte {
	mac := hmac.New(sha256.New, []byte(c.key))
	mac.Write(slices.Concat([]byte{role}, challenge, response, binding))
	return mac.Sum(nil)
}

func freshGreeting() []byte {
	nonce := make([]byte, nonceBytes)
	_, _ = rand.Read(nonce) // never fails
	return append([]byte(magic), nonce...)
}

// readGreeting reads a greeting, which is the magic and a nonce, and then so many more bytes.
func readGreeting(r io.Reader, more int) (greeting, rest []byte, err error) {
	b := make([]byte, len(magic)+nonceBytes+more)
	if _, err := io.ReadFull(r, b); err != nil {
		return nil, nil, err
	}
	if string(b[:len(magic)]) != magic {
		return nil, nil, errNotWeft
	}
	return b[:len(b)-more], b[len(b)-more:], nil
}

// proveAsListener checks the dialer's proof before it sends its own, so that a stranger gets nothing to test guesses of the
// key against. It answers a wrong proof with zeros.
func (c credentials) proveAsListener(peer io.ReadWriter, binding []byte) error {
	challenge := freshGreeting()
	if _, err := peer.Write(challenge); err != nil {
		return err
	}
	response, proof, err := readGreeting(peer, sha256.Size)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, c.proof('D', challenge, response, binding)) {
		_, _ = peer.Write(make([]byte, sha256.Size)) // only a courtesy
		return errUnproven
	}
	_, err = peer.Write(c.proof('L', challenge, response, binding))
	return err
}

func (c credentials) proveAsDialer(peer io.ReadWriter, binding []byte) error {
	challenge, _, err := readGreeting(peer, 0)
	if err != nil {
		return err
	}
	response := freshGreeting()
	if _, err := peer.Write(slices.Concat(response, c.proof('D', challenge, response, binding))); err != nil {
		return err
	}
	var proof [sha256.Size]byte
	if _, err := io.ReadFull(peer, proof[:]); err != nil {
		return err
	}
	switch {
	case proof == [sha256.Size]byte{}:
		return errTokenRefused
	case !hmac.Equal(proof[:], c.proof('L', challenge, response, binding)):
		return errUnproven
	}
	return nil
}

// connect returns a channel to a proven listener.
func (c credentials) connect(ctx context.Context, to endpoint) (*channel, error) {
	socket, err := to.dial(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	peer, err := c.handshake(socket, true)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return peer, nil
}

// introduce sends an offer and waits until the listener has taken it. If that fails it closes the channel.
func (c *channel) introduce(ctx context.Context, own offer) error {
	stop := context.AfterFunc(ctx, c.close)
	err := writeNote(c, note{Offer: &own})
	var answer note
	if err == nil {
		answer, err = readNote(c, maxNoteBytes)
	}
	if answer.OtherJob != nil {
		const unnamed = "no launcher's identity"
		err = fmt.Errorf("%w, with %s, and this one has %s", errOtherJob, cmp.Or(*answer.OtherJob, unnamed), cmp.Or(own.Job, unnamed))
	}
	if err == nil {
		err = c.socket.SetDeadline(time.Time{})
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		c.close()
	}
	return err
}

// welcome acknowledges the offer that introduce sent. If the peer has gone, the next read reports that.
func (c *channel) welcome() {
	_ = writeNote(c, note{})
	_ = c.socket.SetDeadline(time.Time{})
}
