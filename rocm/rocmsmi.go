package rocm

import (
	"unsafe"
)

// rocmSMI is librocm_smi64, which numbers its devices.
var rocmSMI = dialect{
	name:  "ROCm SMI",
	files: []string{"librocm_smi64.so.7", "librocm_smi64.so.1", "librocm_smi64.so"},

	init: "rsmi_init", shutDown: "rsmi_shut_down", pciID: "rsmi_dev_pci_id_get",
	mode: "rsmi_dev_compute_partition_get", memory: "rsmi_dev_memory_total_get", numa: "rsmi_topo_get_numa_node_number",
	linkType: "rsmi_topo_get_link_type", bandwidth: "rsmi_minmax_bandwidth_get",

	statusNames: map[uint32]string{
		1: "invalid arguments", 2: "not supported", 3: "file error", 4: "permission denied", 5: "out of resources",
		6: "internal exception", 7: "input out of bounds", 8: "initialization error", 9: "not yet implemented",
		10: "not found", 11: "insufficient size", 12: "interrupted", 13: "unexpected size", 14: "no data",
		15: "unexpected data", 16: "busy",
	},
	noDriver: []uint32{8},

	handles:  (*library).rsmiIndexes,
	identify: (*library).rsmiIdentify,
}

func (l *library) rsmiIndexes() (indexes []uintptr) {
	var count uint32
	if l.must("rsmi_num_monitor_devices", uintptr(unsafe.Pointer(&count))) {
		for index := range uintptr(count) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func (l *library) rsmiIdentify(m *monitor) {
	m.Name = l.text("rsmi_dev_name_get", m.handle)
	m.Arch = target(l.integer("rsmi_dev_target_graphics_version_get", m.handle))
	m.UUID = uuid(l.integer("rsmi_dev_unique_id_get", m.handle))
	m.Hive = hive(l.integer("rsmi_dev_xgmi_hive_id_get", m.handle))
	var node uint32
	if l.try("rsmi_dev_node_id_get", m.handle, uintptr(unsafe.Pointer(&node))) {
		m.node = node
	}
}
