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

const success = 0

// A dialect is what differs between AMD's two libraries.
type dialect struct {
	name  string
	files []string

	// The symbols of calls that take the same arguments in both.
	init, shutDown, pciID, mode, memory, numa, linkType, bandwidth string

	initFlags   uintptr
	statusNames map[uint32]string
	noDriver    []uint32 // what init may return without the kernel driver

	check    func(*library) error // before init; may be nil
	handles  func(*library) []uintptr
	identify func(*library, *monitor) // sets Name, Arch, UUID, Hive and node
}

// A library is ROCm SMI or AMD SMI, and the faults met in it.
type library struct {
	*dialect
	handle uintptr
	path   string
	faults []error
}

func load() (*library, error) {
	if path := os.Getenv("MXCOMM_ROCM_SMI_LIBRARY"); path != "" {
		handle, _, err := dl.Open(path)
		if err != nil {
			return nil, err
		}
		// AMD SMI comes first, as it exports parts of the other.
		for _, d := range []*dialect{&amdSMI, &rocmSMI} {
			if _, err := purego.Dlsym(handle, d.init); err == nil {
				return &library{dialect: d, handle: handle, path: path}, nil
			}
		}
		return nil, fmt.Errorf("%s lacks %s and %s", path, rocmSMI.init, amdSMI.init)
	}
	for _, d := range []*dialect{&rocmSMI, &amdSMI} {
		files := slices.Clone(d.files)
		for _, file := range d.files {
			files = append(files, filepath.Join(cmp.Or(os.Getenv("ROCM_PATH"), "/opt/rocm"), "lib", file))
		}
		if handle, path, err := dl.Open(files...); !errors.Is(err, dl.ErrMissing) {
			return &library{dialect: d, handle: handle, path: path}, err
		}
	}
	return nil, fmt.Errorf("%w: neither librocm_smi64.so nor libamd_smi.so is installed", topology.ErrAbsent)
}

func (l *library) start() error {
	if l.check != nil {
		if err := l.check(l); err != nil {
			return err
		}
	}
	status, found := l.call(l.init, l.initFlags)
	switch {
	case !found:
		return fmt.Errorf("%s lacks %s", l.path, l.init)
	case status == success:
		return nil
	}
	if _, err := os.Stat("/sys/class/kfd"); slices.Contains(l.noDriver, status) && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s is installed, but the amdgpu kernel driver is not loaded", topology.ErrAbsent, l.name)
	}
	return l.statusError(l.init, status)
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
	fault := l.statusError(symbol, status)
	if !found {
		fault = fmt.Errorf("%s lacks %s", l.path, symbol)
	}
	if !slices.ContainsFunc(l.faults, func(seen error) bool { return seen.Error() == fault.Error() }) {
		l.faults = append(l.faults, fault)
	}
	return false
}

func (l *library) statusError(symbol string, status uint32) error {
	if name, ok := l.statusNames[status]; ok {
		return fmt.Errorf("%s: %s", symbol, name)
	}
	return fmt.Errorf("%s: status %d", symbol, status)
}
