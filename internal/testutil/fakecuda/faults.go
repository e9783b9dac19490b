package fakecuda

/*
static int weft_fake_call(void* function, char* text) { return ((int (*)(char*))function)(text); }
*/
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/sys/dl"
)

// Fault makes driver calls fail. A failing call that frees something still frees it.
type Fault struct {
	Call   string // its name, or "" for every call that can fail
	Status int
	GPUs   uint8 // a bit mask, or zero for all
	After  int   // how many of the calls pass first
	Times  int   // how many then fail, or zero for all
}

// Inject applies a fault in this process, and afresh in each child, until stop is called or the test ends.
// stop names the last call that failed in this process, if any did.
func Inject(t testing.TB, f Fault) (stop func() string) {
	t.Helper()
	const variable = "FAKE_CUDA_FAIL"
	take := func() string {
		_, name := call(t, "fakeCudaTakeFailure")
		return name
	}
	take()
	t.Setenv(variable, fmt.Sprintln(cmp.Or(f.Call, "*"), f.Status, f.GPUs, f.After, f.Times))
	return func() string {
		t.Setenv(variable, "")
		return take()
	}
}

// Resources counts the driver's objects, mappings, endpoints and context references in this process.
func Resources(t testing.TB) int {
	t.Helper()
	count, _ := call(t, "fakeCudaResources")
	return count
}

func call(t testing.TB, name string) (int, string) {
	t.Helper()
	require.True(t, Active(), "the pretend driver is not in use")
	library, err := dl.Open(os.Getenv("WEFT_CUDA_LIB"))
	require.NoError(t, err)
	function, err := library.Lookup(name)
	require.NoError(t, err)
	var text [64]C.char
	return int(C.weft_fake_call(function, &text[0])), C.GoString(&text[0])
}
