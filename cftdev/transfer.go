package cftdev

import (
	"fmt"
	"reflect"
	"unsafe"

	"golang.org/x/exp/constraints"

	"github.com/weft-gpu/weft/internal/device"
)

// Element is a Go type that holds a buffer's elements on the host. uint16 holds the bits of a [Float16] or
// [BFloat16], and uint8 those of an 8-bit float. A slice of uint8 may also hold the raw bytes of a buffer of
// any type.
type Element interface {
	constraints.Float | ~int8 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Upload queues a copy of src to dst, whose type and length must match. It has consumed src when it returns,
// so the caller may change src at once.
//
// Upload does not block, even behind a waiting kernel, because it holds the data in pinned host memory until
// the stream is ready. Only when 1 GiB is held for one device does it block, until some has been sent. That
// memory is kept for reuse until [Device.Close].
func Upload[T Element](s *Stream, dst Buffer, src []T) error {
	bytes, err := hostBytes("src", src, "dst", dst)
	if err == nil {
		err = s.inner().Upload(device.Buffer(dst), bytes)
	}
	return failed("Upload", err)
}

// Download copies src to dst, whose type and length must match. Unless they are empty, it blocks until the
// stream's earlier work has ended and dst is filled. To wait with a deadline, call [Stream.Sync] first.
func Download[T Element](s *Stream, dst []T, src Buffer) error {
	bytes, err := hostBytes("dst", dst, "src", src)
	if err == nil {
		err = s.inner().Download(bytes, device.Buffer(src))
	}
	return failed("Download", err)
}

// Copy queues a copy between two buffers of the stream's device. They must have the same type and length,
// and be the same range or not overlap. Copy does not block.
func Copy(s *Stream, dst, src Buffer) error {
	return failed("Copy", s.inner().Copy(device.Buffer(dst), device.Buffer(src)))
}

// hostBytes returns host's memory if it can hold exactly what b does.
func hostBytes[T Element](hostName string, host []T, bufferName string, b Buffer) ([]byte, error) {
	inner := device.Buffer(b)
	if err := inner.Check(inner.Device()); err != nil {
		return nil, fmt.Errorf("%s: %w", bufferName, err)
	}
	element := reflect.TypeFor[T]()
	bytes := len(host) * int(element.Size())
	switch kind := element.Kind(); {
	case kind == hostKind(b.DType()):
		if len(host) != b.Len() {
			return nil, fmt.Errorf("%s has length %d and %s has length %d", hostName, len(host), bufferName, b.Len())
		}
	case kind == reflect.Uint8:
		if int64(bytes) != inner.Bytes() {
			return nil, fmt.Errorf("%s has %d bytes and %s has %d (length %d of %v)",
				hostName, bytes, bufferName, inner.Bytes(), b.Len(), b.DType())
		}
	default:
		return nil, fmt.Errorf("%s is []%v and %s is %v, which needs []%v",
			hostName, element, bufferName, b.DType(), hostKind(b.DType()))
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(host))), bytes), nil
}

func hostKind(t DType) reflect.Kind {
	return [...]reflect.Kind{
		Float32: reflect.Float32, Float16: reflect.Uint16, BFloat16: reflect.Uint16, Float64: reflect.Float64,
		Float8E4M3: reflect.Uint8, Float8E5M2: reflect.Uint8,
		Int8: reflect.Int8, Int32: reflect.Int32, Int64: reflect.Int64,
		Uint8: reflect.Uint8, Uint32: reflect.Uint32, Uint64: reflect.Uint64,
	}[t]
}
