// Package include holds Weft's device header, the CUDA C++ that kernels use to reach their peers.
//
// A package that compiles the header through cgo must import this one, so that Go's build cache
// notices when the header changes.
package include

import "embed"

// FS holds the header's files under weft/. A kernel includes "weft/cft.cuh".
//
//go:embed weft
var FS embed.FS
