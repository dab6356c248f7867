//go:build cgo && linux

package nvml

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/mxcomm/mxcomm/internal/gpu/visible"
	"github.com/mxcomm/mxcomm/topology"
)

// devices describes every GPU that this process may ask about.
func (s *session) devices() []topology.Device {
	count, status := s.DeviceGetCount()
	if !s.check("nvmlDeviceGetCount", status) {
		return nil
	}
	var handles []nvml.Device
	var addresses []string
	for i := range count {
		handle, status := s.DeviceGetHandleByIndex(i)
		if status == nvml.ERROR_NO_PERMISSION { // another job's GPU
			continue
		}
		if !s.check(fmt.Sprintf("nvmlDeviceGetHandleByIndex(%d)", i), status) {
			continue
		}
		if pci, status := handle.GetPciInfo(); s.check("nvmlDeviceGetPciInfo", status) {
			handles, addresses = append(handles, handle), append(addresses, address(pci))
		}
	}
	var devices []topology.Device
	for i, handle := range handles {
		gpu := s.describe(handle, addresses[i])
		mig, _ := try(s, "nvmlDeviceGetMigMode", func() (int, nvml.Return) {
			current, _, status := handle.GetMigMode()
			return current, status
		})
		if mig == nvml.DEVICE_MIG_ENABLE {
			devices = append(devices, s.instances(handle, gpu)...)
			continue
		}
		gpu.NVLink, gpu.Peers = s.nvlink(handle, addresses)
		devices = append(devices, gpu)
	}
	return devices
}

// address keeps the domain: a GB300's GPUs differ in nothing else.
func address(pci nvml.PciInfo) string {
	return fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
}

func (s *session) describe(handle nvml.Device, pci string) topology.Device {
	gpu := topology.Device{Platform: "cuda", Index: -1, PCI: pci}
	s.identify(handle, &gpu)
	gpu.Arch, _ = try(s, "nvmlDeviceGetCudaComputeCapability", func() (string, nvml.Return) {
		major, minor, status := handle.GetCudaComputeCapability()
		return fmt.Sprintf("sm_%d%d", major, minor), status
	})
	gpu.PCIe.Generation, _ = try(s, "nvmlDeviceGetMaxPcieLinkGeneration", handle.GetMaxPcieLinkGeneration)
	gpu.PCIe.Width, _ = try(s, "nvmlDeviceGetMaxPcieLinkWidth", handle.GetMaxPcieLinkWidth)
	c2c, _ := try(s, "nvmlDeviceGetC2cModeInfoV", handle.GetC2cModeInfoV().V1)
	gpu.C2C = c2c.IsC2cEnabled != 0
	nodes, _ := try(s, "nvmlDeviceGetMemoryAffinity", func() ([]uint, nvml.Return) {
		const maxNodes = 256
		return handle.GetMemoryAffinity(maxNodes, nvml.AFFINITY_SCOPE_NODE)
	})
	for word, mask := range nodes {
		if mask != 0 {
			gpu.NUMA = new(word*bits.UintSize + bits.TrailingZeros(mask))
			break
		}
	}
	return gpu
}

// identify fills in what a GPU and a MIG instance each have of their own.
func (s *session) identify(handle nvml.Device, d *topology.Device) {
	var status nvml.Return
	d.Name, status = handle.GetName()
	s.check("nvmlDeviceGetName", status)
	d.UUID, status = handle.GetUUID()
	s.check("nvmlDeviceGetUUID", status)
	memory, _ := try(s, "nvmlDeviceGetMemoryInfo", handle.GetMemoryInfo)
	d.MemoryBytes = memory.Total
}

// instances lists a GPU's MIG instances, which have no use of NVLink. A GPU
// with none stands for itself.
func (s *session) instances(handle nvml.Device, gpu topology.Device) []topology.Device {
	gpu.Mode = "MIG"
	var instances []topology.Device
	slots, _ := try(s, "nvmlDeviceGetMaxMigDeviceCount", handle.GetMaxMigDeviceCount)
	for slot := range slots {
		mig, ok := try(s, "nvmlDeviceGetMigDeviceHandleByIndex", func() (nvml.Device, nvml.Return) {
			return handle.GetMigDeviceHandleByIndex(slot)
		})
		if ok {
			instance := gpu
			instance.Partition = slot
			s.identify(mig, &instance)
			instances = append(instances, instance)
		}
	}
	if len(instances) == 0 {
		return []topology.Device{gpu}
	}
	return instances
}

// number sets Index as CUDA does on a host whose GPUs are alike. A GPU's number
// selects the first of its MIG instances.
func number(devices []topology.Device) {
	var gpus []int
	for i, d := range devices {
		if i == 0 || d.PCI != devices[i-1].PCI {
			gpus = append(gpus, i)
		}
	}
	// CUDA takes any start of a UUID that only one device has.
	byUUID := func(prefix string) (device int, ok bool) {
		matches := 0
		for i, d := range devices {
			if len(prefix) > len("GPU-") && strings.HasPrefix(d.UUID, prefix) {
				device, matches = i, matches+1
			}
		}
		return device, matches == 1
	}
	index := 0
	for _, i := range visible.Filter("CUDA_VISIBLE_DEVICES", gpus, byUUID) {
		if d := &devices[i]; d.Mode != "MIG" || strings.HasPrefix(d.UUID, "MIG-") {
			d.Index, index = index, index+1
		}
	}
}
