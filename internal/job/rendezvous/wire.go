package rendezvous

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/weft-gpu/weft/internal/job/peers"
)

type kind uint8

const (
	kindNote     kind = iota + 1 // JSON, during Join
	kindBye                      // the process has closed its last group; holds a verdict if its Join failed
	kindLeave                    // the rank has closed a group; with a reason, it has only parted from the receiver
	kindPost                     // Group.Post
	kindExchange                 // Group.Exchange
	kindPing                     // Group.Unresponsive
	kindPong
	kindCall // this and the rest are the steps of Group.Survivors
	kindExpel
	kindQuit
	kindPropose
	kindDecide
)

const (
	// A header is the kind, the number of files, the lengths of the topic (2 bytes) and data (4), and the group.
	headerBytes   = 8 + len(groupID{})
	maxTopicBytes = 1024
	// maxNoteBytes holds an offer whose settings JSON has had to escape throughout.
	maxNoteBytes = 256 << 10
)

type groupID [16]byte

// frame is one message between proven peers.
type frame struct {
	kind  kind
	group groupID
	topic string
	data  []byte
	files []*os.File
}

// head returns what precedes the data.
func (f frame) head(files int) []byte {
	b := append(make([]byte, 0, headerBytes+len(f.topic)), byte(f.kind), byte(files))
	b = binary.BigEndian.AppendUint16(b, uint16(len(f.topic)))
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.data)))
	return append(append(b, f.group[:]...), f.topic...)
}

// cost is what holding the frame counts against a limit. Files weigh enough to bound descriptors too.
func (f frame) cost() int { return 128 + len(f.topic) + len(f.data) + len(f.files)<<16 }

// readFrame reads exactly one frame, and returns how many files were sent with it.
func readFrame(r io.Reader, maxData int) (f frame, files int, err error) {
	var header [headerBytes]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return frame{}, 0, err
	}
	f.kind, f.group, files = kind(header[0]), groupID(header[8:]), int(header[1])
	topicBytes, dataBytes := int(binary.BigEndian.Uint16(header[2:])), int(binary.BigEndian.Uint32(header[4:]))
	switch {
	case f.kind < kindNote || f.kind > kindDecide:
		return frame{}, 0, fmt.Errorf("a frame is of unknown kind %d", f.kind)
	case files > peers.MaxFiles || files > 0 && f.kind != kindExchange:
		return frame{}, 0, fmt.Errorf("a frame of kind %d has %d files", f.kind, files)
	case topicBytes > maxTopicBytes || dataBytes > maxData:
		return frame{}, 0, fmt.Errorf("a frame is too large, with %d bytes of topic and %d of data", topicBytes, dataBytes)
	}
	body := make([]byte, topicBytes+dataBytes)
	if _, err := io.ReadFull(r, body); err != nil {
		return frame{}, 0, err
	}
	f.topic, f.data = string(body[:topicBytes]), body[topicBytes:]
	return f, files, nil
}

// note is a message of Join. An empty one acknowledges the note before it.
type note struct {
	Offer   *offer   `json:",omitempty"`
	Roster  []offer  `json:",omitempty"`
	Verdict *verdict `json:",omitempty"`
	// Missing is the root's answer to a rank that asks which ranks have not joined yet.
	Missing []int `json:",omitempty"`
	// OtherJob turns an offer away, with the listener's identity.
	OtherJob *string `json:",omitempty"`
}

func (n note) frame(k kind) frame {
	data, _ := json.Marshal(n) // a note holds only strings and numbers
	return frame{kind: k, data: data}
}

func (f frame) writeTo(w io.Writer) error {
	_, err := w.Write(append(f.head(0), f.data...))
	return err
}

func writeNote(w io.Writer, n note) error { return n.frame(kindNote).writeTo(w) }

func readNote(r io.Reader, maxData int) (note, error) {
	var n note
	f, _, err := readFrame(r, maxData)
	if err != nil {
		return n, err
	}
	if f.kind != kindNote {
		return n, fmt.Errorf("a frame of kind %d came during Join", f.kind)
	}
	err = json.Unmarshal(f.data, &n)
	return n, err
}

var errHungUp = errors.New("its connection ended without a goodbye, as when a process is killed")

// explainEnd words the usual ends of a connection for people.
func explainEnd(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || isReset(err) {
		return errHungUp
	}
	return err
}
