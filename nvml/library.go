//go:build cgo && linux

package nvml

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/mxcomm/mxcomm/topology"
)

const defaultLibrary = "libnvidia-ml.so.1"

// required are the calls made without a check. Calling a symbol that the
// driver lacks ends the process, so every other call goes through try.
var required = []string{
	"nvmlInit_v2", "nvmlShutdown", "nvmlErrorString", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2",
	"nvmlDeviceGetName", "nvmlDeviceGetUUID", "nvmlDeviceGetPciInfo_v3",
}

// go-nvml keeps its choice of symbols in package variables.
var exclusive sync.Mutex

// A session is an initialized library, and the faults met in it.
type session struct {
	nvml.Interface
	faults []error
}

func probe() ([]topology.Device, error) {
	exclusive.Lock()
	defer exclusive.Unlock()
	s, err := open()
	if err != nil {
		return nil, err
	}
	devices := s.devices()
	s.check("nvmlShutdown", s.Shutdown())
	if len(devices) == 0 && len(s.faults) == 0 {
		return nil, fmt.Errorf("%w: the driver has no GPU", topology.ErrAbsent)
	}
	number(devices)
	return devices, errors.Join(s.faults...)
}

func open() (*session, error) {
	path := cmp.Or(os.Getenv("MXCOMM_NVML_LIBRARY"), defaultLibrary)
	// Init reports any library that fails to load as not found, so load it here
	// first. The handle stays open: once bound, our references to its symbols
	// would dangle if Shutdown unloaded it.
	library := dl.New(path, dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err := library.Open(); err != nil {
		if path == defaultLibrary && strings.Contains(err.Error(), path+": cannot open shared object file: No such file") {
			return nil, fmt.Errorf("%w: %s is not installed", topology.ErrAbsent, path)
		}
		return nil, err
	}
	for _, symbol := range required {
		if library.Lookup(symbol) != nil {
			return nil, fmt.Errorf("%s lacks %s", path, symbol)
		}
	}
	s := &session{Interface: nvml.New(nvml.WithLibraryPath(path))}
	switch status := s.Init(); status {
	case nvml.SUCCESS:
		return s, nil
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return nil, fmt.Errorf("%w: %s is installed, but the NVIDIA kernel driver is not loaded", topology.ErrAbsent, path)
	default:
		return nil, fmt.Errorf("nvmlInit: %w", status)
	}
}

// check reports whether a call succeeded, and records it as a fault if not.
func (s *session) check(call string, status nvml.Return) bool {
	if status == nvml.SUCCESS {
		return true
	}
	// The text is taken now: it comes from the library.
	fault := fmt.Errorf("%s: %s", call, status.Error())
	for _, seen := range s.faults {
		if seen.Error() == fault.Error() {
			return false
		}
	}
	s.faults = append(s.faults, fault)
	return false
}

// try makes a call that the driver or the GPU may not have, and reports whether
// it gave an answer.
func try[T any](s *session, symbol string, call func() (T, nvml.Return)) (T, bool) {
	var nothing T
	if s.Extensions().LookupSymbol(symbol) != nil {
		return nothing, false
	}
	value, status := call()
	switch status {
	case nvml.ERROR_NOT_SUPPORTED, nvml.ERROR_NOT_FOUND, nvml.ERROR_FUNCTION_NOT_FOUND, nvml.ERROR_NO_PERMISSION,
		nvml.ERROR_INVALID_ARGUMENT, nvml.ERROR_ARGUMENT_VERSION_MISMATCH:
		return nothing, false
	}
	if !s.check(symbol, status) {
		return nothing, false
	}
	return value, true
}
