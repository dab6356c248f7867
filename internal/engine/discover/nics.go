package discover

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/mxcomm/mxcomm/topology"
)

// nics lists the RDMA ports and the interfaces that are up. class is /sys/class.
func nics(class string) []topology.NIC {
	// The kernel is asked for the names, since sysfs may show another network
	// namespace's. A host that will not tell has no NIC that we know of.
	interfaces, _ := net.Interfaces()
	var names []string
	for _, i := range interfaces {
		if i.Flags&net.FlagLoopback != 0 || i.Flags&net.FlagRunning == 0 {
			continue
		}
		if addresses, _ := i.Addrs(); len(addresses) > 0 {
			names = append(names, i.Name)
		}
	}
	return describeNICs(class, names)
}

func describeNICs(class string, interfaces []string) []topology.NIC {
	var found []topology.NIC
	rdma := map[string]bool{}
	ports, _ := filepath.Glob(filepath.Join(class, "infiniband/*/ports/*"))
	for _, port := range ports {
		if !strings.HasSuffix(readLine(port, "state"), "ACTIVE") {
			continue
		}
		adapter := filepath.Dir(filepath.Dir(port))
		nic := locate(adapter)
		nic.Name, nic.RDMA = filepath.Base(adapter)+":"+filepath.Base(port), true
		nic.Bandwidth = readNumber(port, "rate") * 1e9 / 8 // "400 Gb/sec (4X NDR)"
		found, rdma[nic.PCI] = append(found, nic), nic.PCI != ""
	}
	for _, name := range interfaces {
		folder := filepath.Join(class, "net", name)
		nic := locate(folder)
		if rdma[nic.PCI] { // the same wire by another name
			continue
		}
		nic.Name = name
		// A veth claims 10 Gbit/s whatever lies behind it.
		if nic.PCI != "" || readLine(folder, "bonding/mode") != "" {
			nic.Bandwidth = readNumber(folder, "speed") * 1e6 / 8
		}
		found = append(found, nic)
	}
	return found
}

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// locate finds the PCI address and NUMA node of the device behind a sysfs folder.
func locate(folder string) (nic topology.NIC) {
	device, _ := filepath.EvalSymlinks(filepath.Join(folder, "device"))
	if name := filepath.Base(device); pciAddress.MatchString(name) {
		nic.PCI = name
		if node, err := strconv.Atoi(readLine(device, "numa_node")); err == nil && node >= 0 {
			nic.NUMA = &node
		}
	}
	return nic
}

// readLine returns "" for an attribute that is missing, as many are.
func readLine(folder, name string) string {
	text, _ := os.ReadFile(filepath.Join(folder, name))
	return strings.TrimSpace(string(text))
}

// readNumber returns an attribute's leading number, or 0 for unknown, which
// drivers write as -1.
func readNumber(folder, name string) float64 {
	word, _, _ := strings.Cut(readLine(folder, name), " ")
	number, _ := strconv.ParseFloat(word, 64)
	return max(number, 0)
}
