package topology

import (
	"cmp"
	"fmt"
)

// end is what deriving a link needs to know of one rank.
type end struct {
	host    int
	device  *Device
	domain  int     // the NVLink domain that spans hosts; 0 for none
	network float64 // the rank's share of its host's NICs
}

// deriveRest gives each pair that has no link the one that its hardware implies.
func (j *Job) deriveRest() error {
	known := map[kind]uint16{}
	for i, l := range j.Links {
		known[l.kind()] = uint16(i + 1)
	}
	ends := j.ends()
	var last kind // neighbouring pairs mostly agree, which saves the look-up
	var entry uint16
	for a := range ends {
		row := j.row(a)
		for b := a + 1; b < len(ends); b++ {
			if row[b] != 0 {
				continue
			}
			if k := derive(&ends[a], &ends[b]); k != last {
				if known[k] == 0 {
					if len(j.Links) == maxLinks {
						return fmt.Errorf("a topology has at most %d kinds of link", maxLinks)
					}
					j.Links = append(j.Links, Link{Class: k.class, Bandwidth: k.bandwidth, PerPair: k.perPair})
					known[k] = uint16(len(j.Links))
				}
				last, entry = k, known[k]
			}
			row[b], j.row(b)[a] = entry, entry
		}
	}
	return nil
}

func (j *Job) ends() []end {
	type domain struct {
		cluster string
		clique  uint32
	}
	domains := map[domain]int{}
	crowd := make([]float64, len(j.Hosts))
	for _, r := range j.Ranks {
		crowd[r.Host]++
	}
	fastest, total := make([]float64, len(j.Hosts)), make([]float64, len(j.Hosts))
	for i, h := range j.Hosts {
		fastest[i], total[i] = h.networkBandwidth()
	}
	ends := make([]end, len(j.Ranks))
	for i, r := range j.Ranks {
		// TCP leaves a host through one interface; NCCL and RCCL use them all.
		e := end{host: r.Host, network: fastest[r.Host] / crowd[r.Host]}
		if r.Device != nil {
			e.device = &j.Devices[*r.Device]
			e.network = min(fastest[r.Host], total[r.Host]/crowd[r.Host])
			if nv := e.device.NVLink; nv.Cluster != "" {
				key := domain{nv.Cluster, nv.Clique}
				if domains[key] == 0 {
					domains[key] = len(domains) + 1
				}
				e.domain = domains[key]
			}
		}
		ends[i] = e
	}
	return ends
}

// Domain returns a label that is equal among the ranks that a fast link joins:
// those of an NVLink clique, or else of a host, which includes its xGMI hives.
func (j *Job) Domain(rank int) string {
	r := j.Ranks[rank]
	if r.Device != nil {
		if nv := j.Devices[*r.Device].NVLink; nv.Cluster != "" {
			return fmt.Sprintf("NVLink %s %d", nv.Cluster, nv.Clique)
		}
	}
	return "host " + cmp.Or(j.Hosts[r.Host].ID, fmt.Sprint(r.Host))
}

// networkBandwidth returns the speed of the fastest NIC, and the sum of all
// that match it. Slower ones are taken to be for storage and management.
func (h Host) networkBandwidth() (fastest, total float64) {
	for _, nic := range h.NICs {
		switch {
		case nic.Bandwidth > fastest:
			fastest, total = nic.Bandwidth, nic.Bandwidth
		case nic.Bandwidth == fastest:
			total += nic.Bandwidth
		}
	}
	return fastest, total
}

// derive returns the link between two ranks. An unknown bandwidth at either
// end is zero, and so wins each min.
func derive(a, b *end) kind {
	x, y := a.device, b.device
	if a.host != b.host {
		if a.domain != 0 && a.domain == b.domain {
			return kind{class: OverNVLink, bandwidth: min(x.NVLink.SwitchBandwidth, y.NVLink.SwitchBandwidth)}
		}
		return kind{class: OverNetwork, bandwidth: min(a.network, b.network)}
	}
	if x == nil || y == nil {
		return kind{class: SameHost}
	}
	there, direct := x.Peers[y.PCI]
	bandwidth := min(there, y.Peers[x.PCI])
	switch {
	case x == y || x.PCI != "" && x.PCI == y.PCI:
		return kind{class: SameDevice, bandwidth: bandwidth}
	case x.Platform == "hip" && (direct || x.Hive != "" && x.Hive == y.Hive):
		return kind{class: OverXGMI, bandwidth: bandwidth, perPair: true}
	case direct:
		return kind{class: OverNVLink, bandwidth: bandwidth, perPair: true}
	case x.NVLink.SwitchLinks > 0 && y.NVLink.SwitchLinks > 0 && a.domain == b.domain:
		return kind{class: OverNVLink, bandwidth: min(x.NVLink.SwitchBandwidth, y.NVLink.SwitchBandwidth)}
	}
	return kind{class: OverPCIe, bandwidth: min(x.PCIe.bandwidth(), y.PCIe.bandwidth())}
}
