package discover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/nvml"
	"github.com/mxcomm/mxcomm/rocm"
	"github.com/mxcomm/mxcomm/topology"
)

// gpus asks each vendor's management library and compute driver.
func gpus() (all []topology.Device, probes []topology.Probe) {
	for _, vendor := range []struct {
		library, platform string
		probe             func() ([]topology.Device, error)
	}{{"nvml", driver.CUDA, nvml.Probe}, {"rocm-smi", driver.HIP, rocm.Probe}} {
		devices, err := vendor.probe()
		probes = append(probes, outcome(vendor.library, len(devices), err))
		usable, err := driver.Devices(vendor.platform)
		probes = append(probes, outcome(vendor.platform, len(usable), err))
		if err == nil {
			devices = match(devices, usable)
		}
		all = append(all, devices...)
	}
	return all, probes
}

func outcome(name string, devices int, err error) topology.Probe {
	if err == nil {
		return topology.Probe{Name: name, State: topology.Found, Detail: fmt.Sprintf("devices: %d", devices)}
	}
	probe := topology.Probe{Name: name, State: topology.Failed, Detail: strings.ReplaceAll(err.Error(), "\n", "; ")}
	for _, absent := range []error{topology.ErrAbsent, driver.ErrUnavailable} {
		if errors.Is(err, absent) {
			probe.State, probe.Detail = topology.Absent, strings.Replace(probe.Detail, absent.Error()+": ", "", 1)
		}
	}
	return probe
}

// match gives the devices the compute driver's numbers, which need not be those
// that the environment suggests, and adds any that only the driver knows.
func match(devices []topology.Device, usable []driver.Info) []topology.Device {
	expected := make([]int, len(devices))
	for i := range devices {
		expected[i], devices[i].Index = devices[i].Index, -1
	}
	for _, info := range usable {
		best, bestScore := -1, 0
		for i, guess := range expected {
			if score := likeness(devices[i], guess, info); devices[i].Index < 0 && score > bestScore {
				best, bestScore = i, score
			}
		}
		if best < 0 {
			best, devices = len(devices), append(devices, topology.Device{Platform: info.Platform, UUID: info.UUID, PCI: wholeGPU(info.PCI)})
			_, function, _ := strings.Cut(info.PCI, ".")
			_, _ = fmt.Sscan(function, &devices[best].Partition)
		}
		// Without its table of PCI ids, ROCm SMI names a GPU by a number.
		d := &devices[best]
		if d.Name == "" || strings.HasPrefix(d.Name, "0x") {
			d.Name = info.Name
		}
		d.Index, d.Arch = info.Index, cmp.Or(info.Arch, d.Arch)
	}
	return devices
}

// likeness is zero for different GPUs. AMD partitions can share both UUID and
// address; then the PCI function tells them apart, or else the expected index.
func likeness(d topology.Device, expectedIndex int, info driver.Info) int {
	score := 0
	// CUDA knows a MIG instance's UUID without its "MIG-".
	if _, uuid, _ := strings.Cut(d.UUID, "-"); uuid != "" && strings.EqualFold("GPU-"+uuid, info.UUID) {
		score += 8
	}
	if d.PCI == wholeGPU(info.PCI) {
		score += 4
	}
	if score == 0 {
		return 0
	}
	if d.Partition > 0 && strings.HasSuffix(info.PCI, fmt.Sprintf(".%d", d.Partition)) {
		score += 2
	}
	if expectedIndex == info.Index {
		score++
	}
	return score
}

func wholeGPU(pci string) string {
	slot, _, _ := strings.Cut(pci, ".")
	return slot + ".0"
}

// TryGPU opens a GPU, which tests its kernels, and times the codecs on it.
func TryGPU(ctx context.Context, d topology.Device, codecs []topology.Codec) topology.Probe {
	device, err := gpu.Open(d.Platform, d.Index)
	if err == nil {
		err = errors.Join(survey.TimeGPU(ctx, device, codecs), device.Close())
	}
	if err != nil {
		return outcome("gpu kernels", 0, err)
	}
	return topology.Probe{Name: "gpu kernels", State: topology.Found, Detail: device.Kernel()}
}
