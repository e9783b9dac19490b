// Package nvml asks NVML about GPUs that CUDA_VISIBLE_DEVICES hides from the CUDA driver. It opens the library at run time,
// so programs need not link go-nvml.
package nvml

/*
#include <stdlib.h>

// NVML_P2P_CAPS_INDEX_ATOMICS and NVML_P2P_STATUS_OK.
enum { kAtomics = 3, kSupported = 0 };

static int weft_nvml_init(void *init) { return ((int (*)(void))init)(); }

static int weft_nvml_has_atomics(void *by_uuid, void *p2p_status, const char *from, const char *to) {
	int (*find)(const char *, void **) = by_uuid;
	int (*ask)(void *, void *, int, int *) = p2p_status;
	void *a, *b;
	int status;
	return find(from, &a) == 0 && find(to, &b) == 0 && ask(a, b, kAtomics, &status) == 0 && status == kSupported;
}
*/
import "C"

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/weft-gpu/weft/internal/sys/dl"
)

type library struct{ byUUID, p2pStatus unsafe.Pointer }

// load returns nil if NVML does not start. It is never shut down, since starting it is slow.
var load = sync.OnceValue(func() *library {
	shared, err := dl.Open("libnvidia-ml.so.1")
	if err != nil {
		return nil
	}
	start, startErr := shared.Lookup("nvmlInit_v2")
	byUUID, byUUIDErr := shared.Lookup("nvmlDeviceGetHandleByUUID")
	p2pStatus, p2pStatusErr := shared.Lookup("nvmlDeviceGetP2PStatus")
	if errors.Join(startErr, byUUIDErr, p2pStatusErr) != nil || C.weft_nvml_init(start) != 0 {
		return nil
	}
	return &library{byUUID, p2pStatus}
})

// HasAtomics reports whether one GPU has native atomics on another, each named "GPU-<uuid>". It is false if NVML cannot say.
func HasAtomics(from, to string) bool {
	l := load()
	if l == nil {
		return false
	}
	cFrom, cTo := C.CString(from), C.CString(to)
	defer C.free(unsafe.Pointer(cFrom))
	defer C.free(unsafe.Pointer(cTo))
	return C.weft_nvml_has_atomics(l.byUUID, l.p2pStatus, cFrom, cTo) != 0
}
