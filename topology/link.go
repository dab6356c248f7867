package topology

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// Class is the kind of path between two ranks.
type Class string

// The classes of link.
const (
	SameDevice  Class = "device" // one GPU, or two partitions of it
	OverNVLink  Class = "nvlink"
	OverXGMI    Class = "xgmi"
	OverPCIe    Class = "pcie"
	SameHost    Class = "host" // host memory on one host, through shared memory or loopback
	OverNetwork Class = "network"
)

var classes = []Class{SameDevice, OverNVLink, OverXGMI, OverPCIe, SameHost, OverNetwork}

// A Link is a kind of path, and the pairs of ranks that have it.
type Link struct {
	Class Class `json:"class"`
	// Bandwidth is what a rank can send to all its peers on this link together
	// while every other rank sends too; with PerPair, it is what each pair has
	// to itself.
	Bandwidth float64 `json:"bandwidth"`
	PerPair   bool    `json:"per_pair,omitempty"`
	// Latency is the time, in seconds, of an exchange of almost nothing.
	Latency float64 `json:"latency,omitempty"`
	// Measured is set where an exchange was timed.
	Measured bool `json:"measured,omitempty"`
	// Pairs joins, in each entry, every rank on one side with every rank on
	// the other. A side reads like "0-3,8".
	Pairs [][2]string `json:"pairs"`
	// Peers is the most that any rank has on this link. Connect sets it.
	Peers int `json:"peers"`
}

// RankBandwidth is what a rank can send to all its peers on this link together.
func (l Link) RankBandwidth() float64 {
	if l.PerPair {
		return l.Bandwidth * float64(l.Peers)
	}
	return l.Bandwidth
}

// kind is a link without its pairs.
type kind struct {
	class              Class
	bandwidth, latency float64
	perPair, measured  bool
}

func (l Link) kind() kind { return kind{l.Class, l.Bandwidth, l.Latency, l.PerPair, l.Measured} }

// Between returns the index in Links of the link between two ranks, or -1
// between a rank and itself.
func (j *Job) Between(a, b int) int { return int(j.row(a)[b]) - 1 }

func (j *Job) row(rank int) []uint16 {
	n := len(j.Ranks)
	return j.matrix[rank*n : (rank+1)*n]
}

// Slowest returns the link on which a rank has the least bandwidth. It fails
// where the job has no link, or one of unknown bandwidth.
func (j *Job) Slowest() (Link, error) {
	if len(j.Links) == 0 {
		return Link{}, errors.New("the topology has a single rank, and so no link")
	}
	slowest := j.Links[j.slowest()]
	if slowest.Bandwidth == 0 {
		return Link{}, fmt.Errorf("the bandwidth of the %s link is unknown", slowest.Class)
	}
	return slowest, nil
}

func (j *Job) slowest() int {
	index := 0
	for i, l := range j.Links {
		if l.RankBandwidth() < j.Links[index].RankBandwidth() {
			index = i
		}
	}
	return index
}

// Connect checks the job and completes Links. Pairs that Links already lists
// keep their link; the rest get theirs from the devices and NICs. The result
// depends on the job alone, so every rank derives the same.
func (j *Job) Connect() error {
	if err := j.check(); err != nil {
		return err
	}
	j.matrix = make([]uint16, len(j.Ranks)*len(j.Ranks))
	if err := j.placeListed(); err != nil {
		return err
	}
	if err := j.deriveRest(); err != nil {
		return err
	}
	j.listPairs()
	for i, l := range j.Links {
		if l.Peers == 0 {
			return fmt.Errorf("links[%d] joins no two ranks", i)
		}
	}
	for i, p := range j.Plans {
		if err := j.checkPlan(p); err != nil {
			return fmt.Errorf("plans[%d]: %w", i, err)
		}
	}
	return nil
}

const maxLinks = math.MaxUint16

func (j *Job) check() error {
	if len(j.Ranks) == 0 || len(j.Ranks) > MaxRanks {
		return fmt.Errorf("a topology has 1 to %d ranks, and this one has %d", MaxRanks, len(j.Ranks))
	}
	if len(j.Links) > maxLinks {
		return fmt.Errorf("a topology has at most %d kinds of link", maxLinks)
	}
	for i, h := range j.Hosts {
		for _, nic := range h.NICs {
			if !isRate(nic.Bandwidth) {
				return fmt.Errorf("hosts[%d]: %q has a bandwidth of %g", i, nic.Name, nic.Bandwidth)
			}
		}
	}
	for i, d := range j.Devices {
		if d.Host < 0 || d.Host >= len(j.Hosts) {
			return fmt.Errorf("devices[%d] is on host %d, but there are %d hosts", i, d.Host, len(j.Hosts))
		}
		valid := isRate(d.NVLink.SwitchBandwidth)
		for _, bandwidth := range d.Peers {
			valid = valid && isRate(bandwidth)
		}
		if !valid {
			return fmt.Errorf("devices[%d] has a bandwidth that is negative or out of range", i)
		}
	}
	for i, r := range j.Ranks {
		switch {
		case r.Host < 0 || r.Host >= len(j.Hosts):
			return fmt.Errorf("ranks[%d] is on host %d, but there are %d hosts", i, r.Host, len(j.Hosts))
		case r.Device == nil:
		case *r.Device < 0 || *r.Device >= len(j.Devices):
			return fmt.Errorf("ranks[%d] uses device %d, but there are %d devices", i, *r.Device, len(j.Devices))
		case j.Devices[*r.Device].Host != r.Host:
			return fmt.Errorf("ranks[%d] is on host %d, but its device is on host %d", i, r.Host, j.Devices[*r.Device].Host)
		}
	}
	for i, l := range j.Links {
		if !slices.Contains(classes, l.Class) {
			return fmt.Errorf("links[%d] has class %q; the classes are %q", i, l.Class, classes)
		}
		if !isRate(l.Bandwidth) || !(l.Latency >= 0 && l.Latency <= 3600) {
			return fmt.Errorf("links[%d] has a bandwidth of %g bytes a second and a latency of %g s", i, l.Bandwidth, l.Latency)
		}
	}
	return j.checkCodecs()
}

// isRate accepts unknown, and the range in which times stay finite.
func isRate(x float64) bool { return x == 0 || x >= 1 && x <= 1e18 }
