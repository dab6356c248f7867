//go:build cgo && linux

package nvml

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/mxcomm/mxcomm/topology"
)

// generations gives each of NVML's version codes its name, and one link's
// bandwidth in each direction once the line coding is taken off.
var generations = map[nvml.NvlinkVersion]struct {
	name      string
	bandwidth float64
}{
	nvml.NVLINK_VERSION_1_0: {"1", 20e9},
	nvml.NVLINK_VERSION_2_0: {"2", 25e9},
	nvml.NVLINK_VERSION_2_2: {"2.2", 25e9},
	nvml.NVLINK_VERSION_3_0: {"3", 25e9},
	nvml.NVLINK_VERSION_3_1: {"3.1", 25e9},
	nvml.NVLINK_VERSION_4_0: {"4", 25e9},
	nvml.NVLINK_VERSION_5_0: {"5", 50e9},
	8:                       {name: "6"},
}

// maxLinks is the most that any driver numbers.
const maxLinks = 36

// nvlink describes a GPU's active links, and the bandwidth to each GPU that
// they reach directly. gpus holds the PCI addresses of the host's GPUs.
func (s *session) nvlink(handle nvml.Device, gpus []string) (nv topology.NVLink, peers map[string]float64) {
	count, ok := s.field(handle, nvml.FI_DEV_NVLINK_LINK_COUNT, 0)
	if !ok {
		count = maxLinks
	}
	for link := range int(min(count, maxLinks)) {
		state, _ := try(s, "nvmlDeviceGetNvLinkState", func() (nvml.EnableState, nvml.Return) { return handle.GetNvLinkState(link) })
		if state != nvml.FEATURE_ENABLED {
			continue
		}
		nv.Links++
		var bandwidth float64
		nv.Version, bandwidth = s.linkSpeed(handle, link)
		remote, typed := try(s, "nvmlDeviceGetNvLinkRemoteDeviceType", func() (nvml.IntNvLinkDeviceType, nvml.Return) {
			return handle.GetNvLinkRemoteDeviceType(link)
		})
		pci, addressed := try(s, "nvmlDeviceGetNvLinkRemotePciInfo_v2", func() (nvml.PciInfo, nvml.Return) {
			return handle.GetNvLinkRemotePciInfo(link)
		})
		if !typed || remote == nvml.NVLINK_DEVICE_TYPE_UNKNOWN {
			remote = nvml.NVLINK_DEVICE_TYPE_SWITCH
			if slices.Contains(gpus, address(pci)) {
				remote = nvml.NVLINK_DEVICE_TYPE_GPU
			}
		}
		switch {
		case remote == nvml.NVLINK_DEVICE_TYPE_SWITCH:
			nv.SwitchLinks++
			nv.SwitchBandwidth += bandwidth
		case remote == nvml.NVLINK_DEVICE_TYPE_GPU && addressed:
			if peers == nil {
				peers = map[string]float64{}
			}
			peers[address(pci)] += bandwidth
		}
	}
	if nv.SwitchLinks > 0 {
		nv.Cluster, nv.Clique = s.fabric(handle)
	}
	return nv, peers
}

// linkSpeed takes the lower of the generation's bandwidth and the speed that
// the driver reports, which includes line coding but shows a slowed link.
func (s *session) linkSpeed(handle nvml.Device, link int) (version string, bandwidth float64) {
	code, _ := try(s, "nvmlDeviceGetNvLinkVersion", func() (uint32, nvml.Return) { return handle.GetNvLinkVersion(link) })
	generation := generations[nvml.NvlinkVersion(code)]
	bandwidth = generation.bandwidth
	megabytes, _ := s.field(handle, nvml.FI_DEV_NVLINK_GET_SPEED, link)
	if reported := float64(megabytes) * 1e6; reported > 0 && (bandwidth == 0 || reported < bandwidth) {
		bandwidth = reported
	}
	return generation.name, bandwidth
}

// field reads an integer field that fits 32 bits, whichever width NVML gives it.
func (s *session) field(handle nvml.Device, id uint32, scope int) (uint32, bool) {
	return try(s, "nvmlDeviceGetFieldValues", func() (uint32, nvml.Return) {
		values := []nvml.FieldValue{{FieldId: id, ScopeId: uint32(scope)}}
		if status := handle.GetFieldValues(values); status != nvml.SUCCESS {
			return 0, status
		}
		return binary.LittleEndian.Uint32(values[0].Value[:]), nvml.Return(values[0].NvmlReturn)
	})
}

// fabric returns the GPU's cluster and clique, or nothing unless it has joined a
// fabric that spans hosts. An H100's switches complete with a UUID of zero.
func (s *session) fabric(handle nvml.Device) (cluster string, clique uint32) {
	var info nvml.GpuFabricInfo
	if v3, ok := try(s, "nvmlDeviceGetGpuFabricInfoV", handle.GetGpuFabricInfoV().V3); ok {
		info = nvml.GpuFabricInfo{ClusterUuid: v3.ClusterUuid, Status: v3.Status, CliqueId: v3.CliqueId, State: v3.State}
	} else if v2, ok := try(s, "nvmlDeviceGetGpuFabricInfoV", handle.GetGpuFabricInfoV().V2); ok {
		info = nvml.GpuFabricInfo{ClusterUuid: v2.ClusterUuid, Status: v2.Status, CliqueId: v2.CliqueId, State: v2.State}
	} else {
		info, _ = try(s, "nvmlDeviceGetGpuFabricInfo", handle.GetGpuFabricInfoV().V1)
	}
	id := info.ClusterUuid
	if info.State != nvml.GPU_FABRIC_STATE_COMPLETED || nvml.Return(info.Status) != nvml.SUCCESS || id == [16]uint8{} {
		return "", 0
	}
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), info.CliqueId
}
