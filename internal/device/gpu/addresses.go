package gpu

import (
	"math/bits"
	"runtime"
	"sync/atomic"
)

// reservedBytes is the address space that this process's mapped views hold.
var reservedBytes atomic.Int64

// affordableShift bounds the length of a new view's endpoints. Views may share a quarter of the address space as
// they come, so a program's first communicators can use all of a GPU's memory. After that each takes at most a
// hundredth, so 64 of any size leave a tenth of the space free.
func affordableShift(endpoints int) uint32 {
	space := int64(1) << 47
	if runtime.GOARCH == "arm64" {
		space = 1 << 48
	}
	room := max(space/4-reservedBytes.Load(), space/100)
	return uint32(bits.Len64(uint64(room/int64(endpoints)))) - 1
}
