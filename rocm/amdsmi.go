package rocm

import (
	"fmt"
	"math"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/topology"
)

// amdSMI is libamd_smi, which has a socket for each GPU and a processor for
// each of its partitions.
var amdSMI = dialect{
	name:  "AMD SMI",
	files: []string{"libamd_smi.so.27", "libamd_smi.so.26", "libamd_smi.so"},

	init: "amdsmi_init", shutDown: "amdsmi_shut_down", pciID: "amdsmi_get_gpu_bdf_id",
	mode: "amdsmi_get_gpu_compute_partition", memory: "amdsmi_get_gpu_memory_total", numa: "amdsmi_topo_get_numa_node_number",
	linkType: "amdsmi_topo_get_link_type", bandwidth: "amdsmi_get_minmax_bandwidth_between_processors",

	initFlags: 1 << 1, // GPUs alone
	statusNames: map[uint32]string{
		1: "invalid arguments", 2: "not supported", 3: "not yet implemented", 4: "cannot load a library",
		5: "cannot load a symbol", 6: "libdrm failed", 7: "call failed", 8: "timed out", 10: "permission denied",
		11: "interrupted", 12: "I/O error", 14: "file error", 15: "out of resources", 16: "internal exception",
		18: "initialization error", 20: "folder not found", 30: "busy", 31: "not found", 32: "not initialized",
		34: "driver not loaded", 40: "no data", 43: "unexpected data",
	},
	noDriver: []uint32{18, 32, 34},

	check:    (*library).amdsmiCheckRelease,
	handles:  (*library).amdsmiProcessors,
	identify: (*library).amdsmiIdentify,
}

// The structures of releases 26 and 27 (ROCm 7 and 10), up to the last field
// that we read. The library writes all of each, and later releases add fields.
type (
	room [1024]byte

	versionInfo struct {
		major uint32 // the year, before release 26
		_     room
	}
	asicInfo struct {
		marketName [256]byte
		_          room
	}
	kfdInfo struct {
		_    uint64 // kfd_id
		node uint32
		_    room
	}
	xgmiInfo struct {
		_    uint8 // xgmi_lanes
		hive uint64
		_    room
	}
)

// amdsmiCheckRelease passes over the releases of ROCm 6, whose calls and
// structures differ, and which came with ROCm SMI.
func (l *library) amdsmiCheckRelease() error {
	const oldest = 26
	var version versionInfo
	if !l.must("amdsmi_get_lib_version", uintptr(unsafe.Pointer(&version))) {
		return l.faults[0]
	}
	if version.major < oldest {
		return fmt.Errorf("%w: %s is release %d of AMD SMI; before %d, install ROCm SMI", topology.ErrAbsent, l.path, version.major, oldest)
	}
	return nil
}

func (l *library) amdsmiProcessors() (processors []uintptr) {
	// Each call gives the count when it has no array to fill.
	var count uint32
	if !l.must("amdsmi_get_socket_handles", uintptr(unsafe.Pointer(&count)), 0) || count == 0 {
		return nil
	}
	sockets := make([]uintptr, count)
	if !l.must("amdsmi_get_socket_handles", uintptr(unsafe.Pointer(&count)), uintptr(unsafe.Pointer(&sockets[0]))) {
		return nil
	}
	for _, socket := range sockets {
		if !l.must("amdsmi_get_processor_handles", socket, uintptr(unsafe.Pointer(&count)), 0) || count == 0 {
			continue
		}
		some := make([]uintptr, count)
		if l.must("amdsmi_get_processor_handles", socket, uintptr(unsafe.Pointer(&count)), uintptr(unsafe.Pointer(&some[0]))) {
			processors = append(processors, some...)
		}
	}
	return processors
}

// amdsmiIdentify leaves out what the library marks as unknown, with all bits set.
func (l *library) amdsmiIdentify(m *monitor) {
	var asic asicInfo
	var model uint16
	if l.try("amdsmi_get_gpu_asic_info", m.handle, uintptr(unsafe.Pointer(&asic))) {
		m.Name = strings.TrimSpace(unix.ByteSliceToString(asic.marketName[:]))
	}
	if m.Name == "" && l.try("amdsmi_get_gpu_id", m.handle, uintptr(unsafe.Pointer(&model))) {
		m.Name = fmt.Sprintf("%#x", model) // as ROCm SMI does
	}
	var xgmi xgmiInfo
	if l.try("amdsmi_get_xgmi_info", m.handle, uintptr(unsafe.Pointer(&xgmi))) && xgmi.hive != math.MaxUint64 {
		m.Hive = hive(xgmi.hive)
	}
	var kfd kfdInfo
	if l.try("amdsmi_get_gpu_kfd_info", m.handle, uintptr(unsafe.Pointer(&kfd))) && kfd.node != math.MaxUint32 {
		m.node = kfd.node
		// The library has these only for a GPU that this process may open.
		m.Arch, m.UUID = kfdIdentity(kfd.node)
	}
}
