// Package nvrtc binds NVIDIA's run-time compiler, which needs no GPU or driver.
package nvrtc

/*
#include <stdlib.h>

typedef struct weft_nvrtc_program *weft_nvrtc_program;

static int weft_nvrtc_version(void *f, int *major, int *minor) {
	return ((int (*)(int *, int *))f)(major, minor);
}
static const char *weft_nvrtc_error_string(void *f, int status) {
	return ((const char *(*)(int))f)(status);
}
static int weft_nvrtc_create(void *f, weft_nvrtc_program *program, const char *text, const char *name,
                             int count, char **headers, char **names) {
	return ((int (*)(weft_nvrtc_program *, const char *, const char *, int, char **, char **))f)(
		program, text, name, count, headers, names);
}
static int weft_nvrtc_destroy(void *f, weft_nvrtc_program program) {
	return ((int (*)(weft_nvrtc_program *))f)(&program);
}
static int weft_nvrtc_compile(void *f, weft_nvrtc_program program, int count, char **options) {
	return ((int (*)(weft_nvrtc_program, int, char **))f)(program, count, options);
}
static int weft_nvrtc_output_size(void *f, weft_nvrtc_program program, size_t *size) {
	return ((int (*)(weft_nvrtc_program, size_t *))f)(program, size);
}
static int weft_nvrtc_output(void *f, weft_nvrtc_program program, void *bytes) {
	return ((int (*)(weft_nvrtc_program, char *))f)(program, bytes);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/weft-gpu/weft/internal/sys/dl"
)

// Library is one loaded copy of NVRTC. It is safe for concurrent use.
type Library struct {
	path     string
	version  Version
	identity string

	errorString, create, destroy, compile unsafe.Pointer
	cubin, ptx, log                       outputGetter
}

type outputGetter struct{ size, bytes unsafe.Pointer }

// Version is a CUDA release.
type Version struct{ Major, Minor int }

func (v Version) String() string { return fmt.Sprintf("%d.%d", v.Major, v.Minor) }

// File is a source file held in memory.
type File struct{ Name, Text string }

// Program is one translation unit. Its headers are included by their names.
type Program struct {
	Source  File
	Headers []File
	Options []string
}

// Output is the result of a compilation. Cubin is empty for a virtual target.
type Output struct {
	Cubin    []byte
	PTX, Log string
}

func bind(shared *dl.Library) (*Library, error) {
	l := &Library{path: shared.Path()}
	var version unsafe.Pointer
	for _, symbol := range []struct {
		name    string
		address *unsafe.Pointer
	}{
		{"nvrtcVersion", &version},
		{"nvrtcGetErrorString", &l.errorString},
		{"nvrtcCreateProgram", &l.create},
		{"nvrtcDestroyProgram", &l.destroy},
		{"nvrtcCompileProgram", &l.compile},
		{"nvrtcGetCUBINSize", &l.cubin.size},
		{"nvrtcGetCUBIN", &l.cubin.bytes},
		{"nvrtcGetPTXSize", &l.ptx.size},
		{"nvrtcGetPTX", &l.ptx.bytes},
		{"nvrtcGetProgramLogSize", &l.log.size},
		{"nvrtcGetProgramLog", &l.log.bytes},
	} {
		address, err := shared.Lookup(symbol.name)
		if err != nil {
			return nil, err
		}
		*symbol.address = address
	}
	var major, minor C.int
	if err := l.check(C.weft_nvrtc_version(version, &major, &minor)); err != nil {
		return nil, err
	}
	l.version = Version{Major: int(major), Minor: int(minor)}
	if l.version.Major < 12 {
		return nil, fmt.Errorf("%s is version %s, which is too old", l.path, l.version)
	}
	return l, nil
}

// Path returns the file that was loaded.
func (l *Library) Path() string { return l.path }

// Version returns the library's CUDA release.
func (l *Library) Version() Version { return l.version }

// Identity tells builds of NVRTC apart. NVRTC does not report its patch level,
// so this adds the size of the library's file to the version. Its name would not do: PyTorch brings the same file under another.
func (l *Library) Identity() string { return l.identity }

// Compile compiles p. When the source is rejected, the error holds the log.
func (l *Library) Compile(p Program) (Output, error) {
	output, err := l.run(p)
	if err != nil {
		return output, fmt.Errorf("compiling %s with NVRTC %s: %w", p.Source.Name, l.version, err)
	}
	return output, nil
}

func (l *Library) run(p Program) (Output, error) {
	var pool stringPool
	defer pool.free()
	text, name := pool.add(p.Source.Text), pool.add(p.Source.Name)
	var headerTexts, headerNames, options []*C.char
	for _, header := range p.Headers {
		headerTexts = append(headerTexts, pool.add(header.Text))
		headerNames = append(headerNames, pool.add(header.Name))
	}
	for _, option := range p.Options {
		options = append(options, pool.add(option))
	}
	if pool.truncated {
		return Output{}, errors.New("a file or an option contains a NUL byte")
	}

	var program C.weft_nvrtc_program
	if err := l.check(C.weft_nvrtc_create(l.create, &program, text, name,
		C.int(len(p.Headers)), unsafe.SliceData(headerTexts), unsafe.SliceData(headerNames))); err != nil {
		return Output{}, err
	}
	defer C.weft_nvrtc_destroy(l.destroy, program)

	compileErr := l.check(C.weft_nvrtc_compile(l.compile, program, C.int(len(options)), unsafe.SliceData(options)))
	log, logErr := l.fetch(program, l.log)
	output := Output{Log: strings.TrimRight(string(log), "\x00\n")}
	if compileErr != nil {
		return output, fmt.Errorf("%w\n%s", compileErr, output.Log)
	}
	ptx, ptxErr := l.fetch(program, l.ptx)
	cubin, cubinErr := l.fetch(program, l.cubin)
	output.PTX, output.Cubin = strings.TrimRight(string(ptx), "\x00"), cubin
	return output, errors.Join(logErr, ptxErr, cubinErr)
}

func (l *Library) fetch(program C.weft_nvrtc_program, getter outputGetter) ([]byte, error) {
	var size C.size_t
	if err := l.check(C.weft_nvrtc_output_size(getter.size, program, &size)); err != nil || size == 0 {
		return nil, err
	}
	bytes := make([]byte, size)
	return bytes, l.check(C.weft_nvrtc_output(getter.bytes, program, unsafe.Pointer(&bytes[0])))
}

func (l *Library) check(status C.int) error {
	if status == 0 {
		return nil
	}
	return errors.New(C.GoString(C.weft_nvrtc_error_string(l.errorString, status)))
}

// stringPool owns the C strings of one compilation.
type stringPool struct {
	strings   []*C.char
	truncated bool // C would read one of them only up to a NUL
}

func (p *stringPool) add(s string) *C.char {
	p.truncated = p.truncated || strings.ContainsRune(s, 0)
	c := C.CString(s)
	p.strings = append(p.strings, c)
	return c
}

func (p *stringPool) free() {
	for _, s := range p.strings {
		C.free(unsafe.Pointer(s))
	}
}
