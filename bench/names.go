package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

// ParseDType returns the dtype with a name from nccl-tests, such as "half", or from
// [cftdev.DType.String]. It ignores case, and does not block.
func ParseDType(name string) (cftdev.DType, error) {
	t, err := find("dtype", elementTypes(), name)
	return t.dtype, err
}

// ParseOp returns the op with a name from nccl-tests. It ignores case, and does not block.
func ParseOp(name string) (collectives.Op, error) {
	r, err := find("op", reductions(), name)
	return r.op, err
}

// find returns the entry that has the given name, in any case.
func find[T interface{ names() []string }](what string, known []T, name string) (T, error) {
	var names []string
	for _, entry := range known {
		if slices.Contains(entry.names(), strings.ToLower(name)) {
			return entry, nil
		}
		names = append(names, entry.names()[0])
	}
	var none T
	return none, fmt.Errorf("%s: unknown value %.64q; use %s", what, name, strings.Join(names, ", "))
}
