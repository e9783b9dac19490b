// Package bench measures and checks Weft's collectives, alone or beside NCCL.
//
// It is the library behind "weft bench", and prints nccl-tests' table. Every
// library gets the same data, loop and timer; docs/bench.md gives the method.
// [P2P] measures the links themselves, as docs/p2p.md describes.
package bench

import (
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

// ParseDType returns the dtype with a name from nccl-tests, such as "half", or from
// [cftdev.DType.String]. It ignores case, and does not block.
func ParseDType(name string) (cftdev.DType, error) {
	t, err := parseDType(name)
	return t.dtype, err
}

// ParseOp returns the op with a name from nccl-tests, or "and", "or" or "xor". "mulsum" is a
// [collectives.ScaledSum] by 2. ParseOp ignores case, and does not block.
func ParseOp(name string) (collectives.Op, error) {
	r, err := parseOp(name)
	return r.op, err
}
