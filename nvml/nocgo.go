//go:build !cgo || !linux

package nvml

import (
	"fmt"

	"github.com/mxcomm/mxcomm/topology"
)

func probe() ([]topology.Device, error) {
	return nil, fmt.Errorf("%w: this program was built without cgo, or not for Linux, so it cannot load NVML", topology.ErrAbsent)
}
