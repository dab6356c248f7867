// Package driver is one small API over the CUDA driver and the HIP runtime.
// Both are loaded at run time, so building needs no toolkit and no cgo.
//
// MXCOMM_CUDA_LIBRARY and MXCOMM_HIP_LIBRARY name a library to load in place
// of the installed one.
package driver

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/gpu/dl"
)

// The platforms.
const (
	CUDA = "cuda"
	HIP  = "hip"
)

// ErrUnavailable is in the chain of errors that mean that this host has no
// driver for the platform, or that the driver sees no device.
var ErrUnavailable = errors.New("no GPU is available")

// Status codes that both platforms share.
const (
	statusNoDevice      = 100
	statusInvalidDevice = 101
	statusNotReady      = 600
)

var platforms = map[string]struct {
	variable string
	files    []string
}{
	CUDA: {"MXCOMM_CUDA_LIBRARY", []string{"libcuda.so.1"}},
	HIP: {"MXCOMM_HIP_LIBRARY", []string{
		"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so",
	}},
}

// library is a loaded and initialized driver.
type library struct {
	platform string
	address  [symbolCount]uintptr
}

// libraries holds what load has returned, by platform and override. Drivers
// are never unloaded: they keep threads and exit handlers.
var libraries sync.Map

func load(platform string) (*library, error) {
	where, ok := platforms[platform]
	if !ok {
		return nil, fmt.Errorf("unknown GPU platform %q: want %s or %s", platform, CUDA, HIP)
	}
	override := os.Getenv(where.variable)
	key := [2]string{platform, override}
	if l, ok := libraries.Load(key); ok {
		return l.(*library), nil
	}
	var handle uintptr
	var err error
	if override != "" {
		if handle, _, err = dl.Open(override); err != nil {
			return nil, fmt.Errorf("%s: %w", where.variable, err)
		}
	} else if handle, _, err = dl.Open(where.files...); errors.Is(err, dl.ErrMissing) {
		return nil, fmt.Errorf("%w: no %s driver: %w", ErrUnavailable, platform, err)
	} else if err != nil {
		return nil, fmt.Errorf("the %s driver is installed, but cannot be loaded: %w", platform, err)
	}
	l := &library{platform: platform}
	for s := range symbolCount {
		if name := l.name(s); name != "" {
			if l.address[s], err = purego.Dlsym(handle, name); err != nil {
				return nil, fmt.Errorf("the %s driver lacks %s (CUDA 12 or ROCm 6 is the oldest that works): %w", platform, name, err)
			}
		}
	}
	// HIP 6.0 says "invalid device" where there is none. From CUDA, that is a fault.
	if err := l.call(initialize, 0); hasStatus(err, statusNoDevice) || platform == HIP && hasStatus(err, statusInvalidDevice) {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	} else if err != nil {
		return nil, err
	}
	libraries.Store(key, l)
	return l, nil
}

func (l *library) name(s symbol) string {
	if l.platform == HIP {
		return symbolNames[s].hip
	}
	return symbolNames[s].cuda
}

// call calls a function that returns a status.
//
//go:uintptrescapes
func (l *library) call(s symbol, args ...uintptr) error {
	result, _, _ := purego.SyscallN(l.address[s], args...)
	if status := int32(result); status != 0 {
		return &statusError{l, s, status}
	}
	return nil
}

type statusError struct {
	library *library
	symbol  symbol
	status  int32
}

func (e *statusError) Error() string {
	var text *byte
	if address := e.library.address[errorString]; e.library.platform == HIP {
		var describe func(int32) *byte
		purego.RegisterFunc(&describe, address)
		text = describe(e.status)
	} else {
		purego.SyscallN(address, uintptr(e.status), uintptr(unsafe.Pointer(&text)))
	}
	return fmt.Sprintf("%s: %s (status %d)", e.library.name(e.symbol), unix.BytePtrToString(text), e.status)
}

func hasStatus(err error, status int32) bool {
	e, ok := errors.AsType[*statusError](err)
	return ok && e.status == status
}
