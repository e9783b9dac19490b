package device

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/weft-gpu/weft/internal/compile/program"
)

// Arguments checks and packs a launch's arguments, one member after another. It is meant for the caller's stack.
type Arguments struct {
	kernel  *ProgramKernel
	given   int
	unicast Buffer // a window that has no multicast, if there is one
	used    [program.MaxMembers]Buffer
	bytes   [program.MaxMembers * unsafe.Sizeof(Context{})]byte // A Context is the largest member.
}

// Begin starts a list of count arguments, for a launch on s.
func (a *Arguments) Begin(s *Stream, k *ProgramKernel, count int) error {
	if !k.valid() {
		return errors.New("kernel is nil or was not made by Program.Kernel")
	}
	if want := len(k.signature.Members); count != want {
		return fmt.Errorf("got %d arguments: want %d", count, want)
	}
	a.kernel = k
	if k.communicates {
		return k.comm.Refusal(s) // A closed communicator is why its windows would be refused.
	}
	return nil
}

func (a *Arguments) next() program.Member { return a.kernel.signature.Members[a.given] }

func (a *Arguments) put(bytes []byte, used Buffer) error {
	m := a.next()
	copy(a.bytes[m.Offset:][:m.Bytes], bytes)
	a.used[a.given] = used
	a.given++
	return nil
}

// Mismatch returns the error for a next argument that is what got describes.
func (a *Arguments) Mismatch(got string) error {
	m := a.next()
	want := [...]string{
		program.Scalar: DType(m.DType).String(), program.Bool: "bool", program.Span: "a Buffer of " + DType(m.DType).String(),
		program.Window: "a Window, from Comm.Window", program.Context: "a Context, from Reservation.Context",
	}[m.Kind]
	return fmt.Errorf("argument %d is %s: want %s", a.given+1, got, want)
}

func (a *Arguments) refuse(err error) error {
	return fmt.Errorf("argument %d, the %s: %w", a.given+1, spell(a.next()), err)
}

// Scalar adds a number of type t, given by its bits.
func (a *Arguments) Scalar(t DType, bits uint64) error {
	if m := a.next(); m.Kind != program.Scalar || DType(m.DType) != t {
		return a.Mismatch(t.String())
	}
	var bytes [8]byte
	binary.LittleEndian.PutUint64(bytes[:], bits)
	return a.put(bytes[:], Buffer{})
}

// Int adds a number for any integer member that can hold it.
func (a *Arguments) Int(n int) error {
	m := a.next()
	t, spare := DType(m.DType), 64-8*m.Bytes
	switch {
	case m.Kind != program.Scalar || t.IsFloat():
		return a.Mismatch("int")
	case t.IsSigned() && n<<spare>>spare != n, !t.IsSigned() && (n < 0 || uint64(n)<<spare>>spare != uint64(n)):
		return a.refuse(fmt.Errorf("%d does not fit", n))
	}
	return a.Scalar(t, uint64(n))
}

// Bool adds a bool.
func (a *Arguments) Bool(value bool) error {
	if a.next().Kind != program.Bool {
		return a.Mismatch("bool")
	}
	return a.put(bytesOf(&value), Buffer{})
}

// Buffer adds a Span.
func (a *Arguments) Buffer(b Buffer) error {
	m := a.next()
	if m.Kind != program.Span {
		return a.Mismatch("a Buffer")
	}
	if err := b.Check(a.kernel.kernel.device); err != nil {
		return a.refuse(err)
	}
	if b.dtype != DType(m.DType) {
		return a.Mismatch("a Buffer of " + b.dtype.String())
	}
	return a.put(bytesOf(&[2]uint64{uint64(b.ptr), uint64(b.length)}), b)
}

// Window adds a Window.
func (a *Arguments) Window(w Window) error {
	if a.next().Kind != program.Window {
		return a.Mismatch("a Window")
	}
	owner := a.kernel.ownerOf(w)
	if owner == nil {
		return a.refuse(errors.New("it is zero, its buffer was freed, or it is another rank's or communicator's"))
	}
	if b := (Buffer{allocation: owner}); !b.Multicast() {
		a.unicast = b
	}
	return cmp.Or(a.put(bytesOf(&w), Buffer{allocation: owner}), a.fitContexts())
}

// fitContexts keeps the contexts so far from multicasting to a window that has no multicast.
func (a *Arguments) fitContexts() (err error) {
	if a.unicast.allocation == nil {
		return nil
	}
	for i, m := range a.kernel.signature.Members[:a.given] {
		if m.Kind != program.Context {
			continue
		}
		var c Context
		copy(bytesOf(&c), a.bytes[m.Offset:])
		if c, err = c.Reaching(a.unicast); err != nil {
			return fmt.Errorf("argument %d, the Context: %w", i+1, err)
		}
		copy(a.bytes[m.Offset:], bytesOf(&c))
	}
	return nil
}

// Context adds a Context.
func (a *Arguments) Context(c Context) error {
	if a.next().Kind != program.Context {
		return a.Mismatch("a Context")
	}
	owner := a.kernel.ownerOf(c.reserved)
	if owner == nil {
		return a.refuse(errors.New("it is zero, its reservation was freed, or it is another rank's or communicator's"))
	}
	return cmp.Or(a.put(bytesOf(&c), Buffer{allocation: owner}), a.fitContexts())
}

// ownerOf returns the live allocation that a window lies in, or nil if it has none that the kernel may use.
func (k *ProgramKernel) ownerOf(w Window) *allocation {
	d := k.kernel.device
	owner, err := d.addresses.resolve(w.address, w.Bytes())
	if err != nil || owner == nil || !k.communicates {
		return owner
	}
	b := Buffer{device: d, allocation: owner, ptr: w.address, length: int(w.bytes), dtype: Uint8}
	if _, offset, ok := k.comm.Heap.Locate(b, k.comm.Rank); !ok || uint64(offset) != w.offset {
		return nil
	}
	return owner
}

func bytesOf[T bool | [2]uint64 | Window | Context](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// String returns text such as "scale(Span<float>, float)".
func (k *ProgramKernel) String() string {
	if !k.valid() {
		return "<nil>"
	}
	members := make([]string, len(k.signature.Members))
	for i, m := range k.signature.Members {
		members[i] = spell(m)
	}
	return fmt.Sprintf("%s(%s)", k.signature.Name, strings.Join(members, ", "))
}

// spell names a member's type as the device header does.
func spell(m program.Member) string {
	element := [...]string{
		Float32: "float", Float16: "Half", BFloat16: "BFloat", Float64: "double", Int32: "i32", Int64: "i64",
		Uint8: "u8", Int8: "signed char", Uint32: "u32", Uint64: "u64", Float8E4M3: "E4M3", Float8E5M2: "E5M2",
	}[m.DType]
	return [...]string{
		program.Scalar: element, program.Bool: "bool", program.Span: "Span<" + element + ">", program.Window: "Window", program.Context: "Context",
	}[m.Kind]
}
