// Package topology describes the hardware under a job as plain data, derives
// the link between each pair of ranks, and plans a codec for each link.
//
// A [Job] is the same for NVIDIA, AMD and CPU-only machines, and is what
// "mxcomm topology --json" prints. Packages nvml and rocm fill in its devices.
// Every bandwidth is in bytes a second, in one direction; zero means unknown.
package topology

import (
	"errors"
	"strings"
)

// ErrAbsent is in the chain of a probe's error where the host has no library,
// no driver or no device of that vendor. Any other error is a fault.
var ErrAbsent = errors.New("absent")

// MaxRanks is the largest job that can be described. A job takes two bytes of
// memory for each pair of ranks.
const MaxRanks = 8192

// A Job is a set of ranks, the hardware that they run on, and what is known of
// its speed. After building or changing one, call [Job.Connect].
type Job struct {
	// Kernel names the CPU kernel of the first host, such as "avx2".
	Kernel  string   `json:"kernel"`
	Hosts   []Host   `json:"hosts"`
	Devices []Device `json:"devices"`
	Ranks   []Rank   `json:"ranks"`
	// Links holds each kind of link once, with the pairs that it joins.
	Links []Link `json:"links"`
	// Codecs are the candidates that a plan chooses from.
	Codecs []Codec `json:"codecs,omitempty"`
	// Plans are saved plans, one for each error limit.
	Plans []Plan `json:"plans,omitempty"`

	matrix []uint16 // index into Links of each ordered pair, plus one
}

// A Host is a set of ranks that reach each other without a network.
type Host struct {
	Name string `json:"name"`
	// ID tells hosts of one name apart, such as containers and network
	// namespaces.
	ID     string  `json:"id,omitempty"`
	Kernel string  `json:"kernel,omitempty"`
	NICs   []NIC   `json:"nics,omitempty"`
	Probes []Probe `json:"probes,omitempty"`
}

// A NIC is a network interface or an RDMA port that is up.
type NIC struct {
	Name string `json:"name"`
	RDMA bool   `json:"rdma,omitempty"`
	PCI  string `json:"pci,omitempty"`
	NUMA *int   `json:"numa,omitempty"`
	// Bandwidth is unknown for a virtual interface, whatever speed it claims.
	Bandwidth float64 `json:"bandwidth"`
}

// A Probe is the outcome of asking one library about the host.
type Probe struct {
	Name   string `json:"name"`
	State  State  `json:"state"`
	Detail string `json:"detail,omitempty"`
}

// State says how a probe ended.
type State string

// The outcomes of a probe.
const (
	Found  State = "found"  // the library answered
	Absent State = "absent" // no library, no driver or no device
	Failed State = "failed" // the library is there, and gave an error
)

// A Device is a GPU, or a partition of one.
type Device struct {
	// Host is an index into the job's Hosts.
	Host int `json:"host"`
	// Platform is "cuda" or "hip".
	Platform string `json:"platform"`
	// Index is the device's number in the compute driver, or -1 where the
	// process cannot use it.
	Index int    `json:"index"`
	Name  string `json:"name"`
	// Arch is the compute capability or gfx target: "sm_103", "gfx942".
	Arch string `json:"arch,omitempty"`
	UUID string `json:"uuid,omitempty"`
	// PCI is the address of the whole GPU, as in "0008:06:00.0". Its
	// partitions share it.
	PCI string `json:"pci,omitempty"`
	// Mode is "MIG", or AMD's compute partition mode, such as "SPX" or "CPX".
	Mode string `json:"mode,omitempty"`
	// Partition numbers the partitions of one GPU.
	Partition   int    `json:"partition,omitempty"`
	MemoryBytes uint64 `json:"memory_bytes,omitempty"`
	// NUMA is the nearest node with CPUs.
	NUMA *int `json:"numa,omitempty"`
	PCIe PCIe `json:"pcie,omitzero"`
	// C2C is set where NVLink-C2C joins the GPU to its CPU.
	C2C    bool   `json:"c2c,omitempty"`
	NVLink NVLink `json:"nvlink,omitzero"`
	// Hive is equal among AMD GPUs that xGMI joins.
	Hive string `json:"hive,omitempty"`
	// Peers maps the PCI address of each GPU at the end of a direct NVLink or
	// xGMI link to that link's bandwidth. The device's own address stands for
	// its sibling partitions.
	Peers map[string]float64 `json:"peers,omitempty"`
}

// PCIe is the best state that a device's PCI Express link can reach. An idle
// GPU drops below it to save power.
type PCIe struct {
	Generation int `json:"generation"`
	Width      int `json:"width"`
}

// bandwidth is what remains after line coding.
func (p PCIe) bandwidth() float64 {
	lane := [...]float64{1: 250e6, 500e6, 985e6, 1969e6, 3938e6, 7563e6, 15125e6}
	if p.Generation < 1 || p.Generation >= len(lane) || p.Width < 1 {
		return 0
	}
	return lane[p.Generation] * float64(p.Width)
}

// NVLink describes a GPU's active NVLinks.
type NVLink struct {
	// Version is the generation: "4" on H100, "5" on GB300.
	Version string `json:"version,omitempty"`
	Links   int    `json:"links"`
	// SwitchLinks counts the links that end at an NVSwitch, and
	// SwitchBandwidth is their sum.
	SwitchLinks     int     `json:"switch_links,omitempty"`
	SwitchBandwidth float64 `json:"switch_bandwidth,omitempty"`
	// Cluster is set where the GPU has joined a fabric that spans hosts. GPUs
	// with equal Cluster and Clique form one NVLink domain.
	Cluster string `json:"cluster,omitempty"`
	Clique  uint32 `json:"clique,omitempty"`
}

// A Rank is one process of the job.
type Rank struct {
	// Host is an index into the job's Hosts.
	Host int `json:"host"`
	// Device is an index into the job's Devices. It is nil where the rank's
	// bytes travel from host memory.
	Device *int `json:"device,omitempty"`
	// Route is the way that its bytes took in a running job, as in all2all.Stats.
	Route string `json:"route,omitempty"`
}

// FP8 returns the format that the codec name "fp8" stands for in this job:
// "e4m3fnuz" where every usable GPU is of the MI300 family, which converts to
// it natively, and "e4m3fn" otherwise.
func (j *Job) FP8() string {
	format := "e4m3fn"
	for _, d := range j.Devices {
		switch {
		case d.Index < 0:
		case strings.HasPrefix(d.Arch, "gfx94"):
			format = "e4m3fnuz"
		default:
			return "e4m3fn"
		}
	}
	return format
}
