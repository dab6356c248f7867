package rocm

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/topology"
)

// A monitor is the library's word for a GPU or a partition.
type monitor struct {
	topology.Device
	handle uintptr // in the library
	node   uint32  // in the kernel driver, whose order the runtime follows
}

func (l *library) monitors() []monitor {
	var monitors []monitor
	for _, handle := range l.handles(l) {
		if m, ok := l.describe(handle); ok {
			monitors = append(monitors, m)
		}
	}
	// Only a GPU's first partition answers for what they all share.
	for i := range monitors {
		m := &monitors[i]
		if at := slices.IndexFunc(monitors, func(o monitor) bool { return o.PCI == m.PCI && o.Partition == 0 }); at >= 0 {
			first := monitors[at]
			m.Name, m.Mode, m.UUID = first.Name, first.Mode, cmp.Or(m.UUID, first.UUID)
		}
	}
	return monitors
}

func (l *library) describe(handle uintptr) (monitor, bool) {
	m := monitor{Device: topology.Device{Platform: "hip", Index: -1}, handle: handle}
	var id uint64
	if !l.must(l.pciID, handle, uintptr(unsafe.Pointer(&id))) {
		return m, false
	}
	m.PCI, m.Partition = address(id)
	m.PCIe = pcie(m.PCI)
	m.Mode = l.text(l.mode, handle)
	l.identify(l, &m)
	const vram = 0
	var memory uint64
	if l.try(l.memory, handle, vram, uintptr(unsafe.Pointer(&memory))) {
		m.MemoryBytes = memory
	}
	var numa uint32
	if l.try(l.numa, handle, uintptr(unsafe.Pointer(&numa))) {
		m.NUMA = new(int(numa))
	}
	return m, true
}

func (l *library) integer(symbol string, handle uintptr) uint64 {
	var value uint64
	if !l.try(symbol, handle, uintptr(unsafe.Pointer(&value))) {
		return 0
	}
	return value
}

func (l *library) text(symbol string, handle uintptr) string {
	var buffer [256]byte
	if !l.try(symbol, handle, uintptr(unsafe.Pointer(&buffer)), uintptr(len(buffer)-1)) {
		return ""
	}
	return strings.TrimSpace(unix.ByteSliceToString(buffer[:]))
}

func uuid(id uint64) string {
	if id == 0 {
		return ""
	}
	return fmt.Sprintf("GPU-%016x", id)
}

func hive(id uint64) string {
	if id == 0 {
		return ""
	}
	return fmt.Sprintf("%016x", id)
}

// address splits the library's PCI id. Newer kernels put the partition in bits
// 28 to 31, and older ones in the function.
func address(id uint64) (pci string, partition int) {
	return fmt.Sprintf("%04x:%02x:%02x.0", id>>32, id>>8&0xff, id>>3&0x1f), int(cmp.Or(id>>28&0xf, id&7))
}

// target names a graphics version. ROCm 7 gives gfx942 as 0x942. Earlier
// releases give a decimal 942, 1100 for gfx1100 and 9010 for gfx90a, which no
// hexadecimal target (0x700 to 0x12ff) can be taken for.
func target(version uint64) string {
	switch {
	case version == 0:
		return ""
	case version < 0x700:
		return fmt.Sprintf("gfx%d", version)
	case version >= 9000 && version < 9016:
		return fmt.Sprintf("gfx90%x", version-9000)
	case version >= 0x9000 && version < 0x9016: // 9010 with its digits read as hexadecimal
		return fmt.Sprintf("gfx90%x", version>>4&0xf*10+version&0xf)
	}
	return fmt.Sprintf("gfx%x", version)
}

// pcie reads sysfs, as the library's structure for this changes between releases.
func pcie(pci string) topology.PCIe {
	read := func(name string) float64 {
		text, _ := os.ReadFile(filepath.Join("/sys/bus/pci/devices", pci, name))
		number, _, _ := strings.Cut(strings.TrimSpace(string(text)), " ") // "32.0 GT/s PCIe"
		value, _ := strconv.ParseFloat(number, 64)
		return value
	}
	generation := 1 + slices.Index([]float64{2.5, 5, 8, 16, 32, 64, 128}, read("max_link_speed"))
	return topology.PCIe{Generation: generation, Width: int(read("max_link_width"))}
}

// connect records the xGMI links. Partitions share their GPU's links, so each
// asks about one partition of every GPU, its own included.
func (l *library) connect(monitors []monitor) {
	const xgmi = 2
	for i := range monitors {
		a, asked := &monitors[i], map[string]bool{}
		for _, b := range monitors {
			if b.handle == a.handle || asked[b.PCI] {
				continue
			}
			asked[b.PCI] = true
			var hops, lowest, highest uint64
			var kind uint32
			if !l.try(l.linkType, a.handle, b.handle, uintptr(unsafe.Pointer(&hops)), uintptr(unsafe.Pointer(&kind))) || kind != xgmi {
				continue
			}
			if !l.try(l.bandwidth, a.handle, b.handle, uintptr(unsafe.Pointer(&lowest)), uintptr(unsafe.Pointer(&highest))) {
				highest = 0
			}
			if a.Peers == nil {
				a.Peers = map[string]float64{}
			}
			a.Peers[b.PCI] = float64(highest) * 1e6
		}
	}
}
