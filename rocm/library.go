package rocm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/ebitengine/purego"

	"github.com/mxcomm/mxcomm/internal/gpu/dl"
	"github.com/mxcomm/mxcomm/topology"
)

// Values of rsmi_status_t.
const (
	success   = 0
	initError = 8
)

var statusNames = [...]string{
	1: "invalid arguments", "not supported", "file error", "permission denied", "out of resources", "internal exception",
	"input out of bounds", "initialization error", "not yet implemented", "not found", "insufficient size", "interrupted",
	"unexpected size", "no data", "unexpected data", "busy",
}

// A library is ROCm SMI, and the faults met in it.
type library struct {
	handle uintptr
	path   string
	faults []error
}

func load() (*library, error) {
	if path := os.Getenv("MXCOMM_ROCM_SMI_LIBRARY"); path != "" {
		handle, _, err := dl.Open(path)
		return &library{handle: handle, path: path}, err
	}
	var files []string
	for _, folder := range []string{"", filepath.Join(cmp.Or(os.Getenv("ROCM_PATH"), "/opt/rocm"), "lib")} {
		for _, suffix := range []string{".7", ".1", ""} {
			files = append(files, filepath.Join(folder, "librocm_smi64.so"+suffix))
		}
	}
	handle, path, err := dl.Open(files...)
	if errors.Is(err, dl.ErrMissing) {
		return nil, fmt.Errorf("%w: librocm_smi64.so is not installed", topology.ErrAbsent)
	}
	return &library{handle: handle, path: path}, err
}

func (l *library) start() error {
	status, found := l.call("rsmi_init", 0)
	switch {
	case !found:
		return fmt.Errorf("%s lacks rsmi_init", l.path)
	case status == success:
		return nil
	}
	if _, err := os.Stat("/sys/class/kfd"); status == initError && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: ROCm SMI is installed, but the amdgpu kernel driver is not loaded", topology.ErrAbsent)
	}
	return statusError("rsmi_init", status)
}

// call finds each symbol when it is needed, as older libraries lack some.
//
//go:uintptrescapes
func (l *library) call(symbol string, arguments ...uintptr) (status uint32, found bool) {
	function, err := purego.Dlsym(l.handle, symbol)
	if err != nil {
		return 0, false
	}
	result, _, _ := purego.SyscallN(function, arguments...)
	return uint32(result), true
}

// try makes a call whose answer we can do without. Partitions refuse such calls
// with many different statuses, so none counts as a fault.
//
//go:uintptrescapes
func (l *library) try(symbol string, arguments ...uintptr) bool {
	status, found := l.call(symbol, arguments...)
	return found && status == success
}

// must makes a call that works on any sound installation, and records a fault
// if it does not.
//
//go:uintptrescapes
func (l *library) must(symbol string, arguments ...uintptr) bool {
	status, found := l.call(symbol, arguments...)
	if found && status == success {
		return true
	}
	fault := statusError(symbol, status)
	if !found {
		fault = fmt.Errorf("%s lacks %s", l.path, symbol)
	}
	if !slices.ContainsFunc(l.faults, func(seen error) bool { return seen.Error() == fault.Error() }) {
		l.faults = append(l.faults, fault)
	}
	return false
}

func statusError(symbol string, status uint32) error {
	if int64(status) < int64(len(statusNames)) {
		return fmt.Errorf("%s: %s", symbol, statusNames[status])
	}
	return fmt.Errorf("%s: status %d", symbol, status)
}
