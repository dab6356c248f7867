// Package discover finds out what a rank has: its host, its GPUs and its NICs.
// The shared library cannot hold the vendors' libraries that this needs.
package discover

import (
	"fmt"
	"os"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// Host describes this host as a job of one rank in host memory. Libraries that
// are absent or failing are noted in the host's Probes, and are no error.
func Host() (*topology.Job, error) {
	kernel, err := compress.Kernel()
	if err != nil {
		return nil, err
	}
	name, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	devices, probes := gpus()
	host := topology.Host{Name: name, ID: survey.HostID(""), Kernel: kernel, NICs: nics("/sys/class"), Probes: probes}
	return &topology.Job{Kernel: kernel, Hosts: []topology.Host{host}, Devices: devices, Ranks: []topology.Rank{{}}}, nil
}

// UseDevice puts the job's only rank on the GPU that the compute driver knows
// by this platform and index.
func UseDevice(part *topology.Job, platform string, index int) error {
	for i, d := range part.Devices {
		if d.Platform == platform && d.Index == index {
			part.Ranks[0].Device = &i
			// Between ranks whose NCCL_HOSTID differs, NCCL uses the network.
			part.Hosts[0].ID = survey.HostID(os.Getenv("NCCL_HOSTID"))
			return nil
		}
	}
	return fmt.Errorf(`there is no device %s:%d; "mxcomm topology" lists the devices`, platform, index)
}
