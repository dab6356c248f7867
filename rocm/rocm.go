// Package rocm describes a host's AMD GPUs through the ROCm SMI library or,
// without it, AMD SMI. They are loaded at run time from the loader's path,
// $ROCM_PATH/lib or /opt/rocm/lib. MXCOMM_ROCM_SMI_LIBRARY names a file of either
// to load in their place. It needs no cgo.
package rocm

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/mxcomm/mxcomm/internal/gpu/visible"
	"github.com/mxcomm/mxcomm/topology"
)

// Shutting the library down must not overlap another probe's calls.
var exclusive sync.Mutex

// Probe lists the GPUs in the order of the ROCm runtime, with each partition as
// a device. Index follows ROCR_VISIBLE_DEVICES, and then HIP_VISIBLE_DEVICES or
// CUDA_VISIBLE_DEVICES; it is -1 for a device that they hide.
//
// The error wraps [topology.ErrAbsent] where there is no library, driver or
// GPU. Where only some calls fail, Probe returns what it learned beside the error.
func Probe() ([]topology.Device, error) {
	exclusive.Lock()
	defer exclusive.Unlock()
	l, err := load()
	if err != nil {
		return nil, err
	}
	if err := l.start(); err != nil {
		return nil, err
	}
	monitors := l.monitors()
	l.connect(monitors)
	l.must(l.shutDown)
	if len(monitors) == 0 && len(l.faults) == 0 {
		return nil, fmt.Errorf("%w: %s finds no GPU", topology.ErrAbsent, l.name)
	}
	slices.SortStableFunc(monitors, func(a, b monitor) int { return cmp.Compare(a.node, b.node) })
	devices := make([]topology.Device, len(monitors))
	for i, m := range monitors {
		devices[i] = m.Device
	}
	number(devices)
	return devices, errors.Join(l.faults...)
}

// number sets Index: the runtime filters the devices, and HIP filters those.
func number(devices []topology.Device) {
	usable := make([]int, len(devices))
	for i := range usable {
		usable[i] = i
	}
	byUUID := func(uuid string) (int, bool) {
		at := slices.IndexFunc(usable, func(i int) bool { return uuid != "" && strings.EqualFold(devices[i].UUID, uuid) })
		if at < 0 {
			return 0, false
		}
		return usable[at], true
	}
	usable = visible.Filter("ROCR_VISIBLE_DEVICES", usable, byUUID)
	variable := "HIP_VISIBLE_DEVICES"
	if _, set := os.LookupEnv(variable); !set {
		variable = "CUDA_VISIBLE_DEVICES"
	}
	for index, i := range visible.Filter(variable, usable, byUUID) {
		devices[i].Index = index
	}
}
