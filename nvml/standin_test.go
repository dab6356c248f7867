//go:build cgo && linux

package nvml_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/nvml"
	"github.com/mxcomm/mxcomm/topology"
)

// A process binds to one library for good, and a missing symbol would end it, so
// each probe runs in a child.
const childVariable = "MXCOMM_TEST_NVML_CHILD"

type outcome struct {
	Devices []topology.Device
	Error   string
	Absent  bool
}

var scratch string

func TestMain(m *testing.M) {
	var err error
	if os.Getenv(childVariable) != "" {
		_, _ = nvml.Probe() // the answer must survive a second use
		devices, err := nvml.Probe()
		o := outcome{Devices: devices, Absent: errors.Is(err, topology.ErrAbsent)}
		if err != nil {
			o.Error = err.Error()
		}
		if err := json.NewEncoder(os.Stdout).Encode(o); err != nil {
			panic(err)
		}
		return
	}
	if scratch, err = os.MkdirTemp("", "nvml"); err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	m.Run()
}

func builder(name string, flags ...string) func(*testing.T) string {
	build := sync.OnceValues(func() ([]byte, error) {
		module, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml").Output()
		if err != nil {
			return nil, err
		}
		header := filepath.Join(strings.TrimSpace(string(module)), "pkg/nvml")
		return exec.Command("cc", append(flags, "-shared", "-fPIC", "-I", header, "-o", filepath.Join(scratch, name), "testdata/standin.c")...).CombinedOutput()
	})
	return func(t *testing.T) string {
		t.Helper()
		if output, err := build(); err != nil {
			t.Fatalf("building the stand-in: %v\n%s", err, output)
		}
		return filepath.Join(scratch, name)
	}
}

var (
	newDriver    = builder("new.so")
	oldDriver    = builder("old.so", "-DOLD_DRIVER")
	brokenDriver = builder("broken.so", "-DnvmlInit_v2=somethingElse")
)

// A card is one GPU of the stand-in.
type card struct {
	name, uuid, cluster                                           string
	domain, bus, major, minor, mebibytes, generation, width, numa int
	c2c, links, linksDown, version, speed, state, status          int
	clique, mig, instances, handleStatus                          int
	peer                                                          int
}

const (
	toSwitch    = -1
	completed   = 3
	zeroCluster = "00000000-0000-0000-0000-000000000000"
	rackCluster = "0badcafe-1111-2222-3333-444455556666"
)

func (c card) String() string {
	return fmt.Sprintln(c.name+"|", c.uuid, strings.ReplaceAll(c.cluster, "-", ""), c.domain, c.bus, c.major, c.minor, c.mebibytes,
		c.generation, c.width, c.numa, c.c2c, c.links, c.linksDown, c.version, c.speed, c.state, c.status, c.clique, c.mig,
		c.instances, c.handleStatus, c.peer)
}

func uuid(host, gpu int) string {
	return fmt.Sprintf("GPU-a%03x%04x-0000-4000-8000-00000000c0de", gpu, host)
}

func gb300Tray() (cards []card) {
	for i, domain := range []int{0x08, 0x09, 0x18, 0x19} {
		cards = append(cards, card{
			name: "NVIDIA GB300", uuid: uuid(0, i), cluster: rackCluster, domain: domain, bus: 6, major: 10, minor: 3,
			mebibytes: 284208, generation: 6, width: 16, numa: i / 2, c2c: 1, links: 18, version: 7, speed: 53125,
			state: completed, clique: 32766, peer: toSwitch,
		})
	}
	return cards
}

func h100Host() (cards []card) {
	for i := range 8 {
		cards = append(cards, card{
			name: "NVIDIA H100 80GB HBM3", uuid: uuid(0, i), cluster: zeroCluster, bus: 0x20 + 0x10*i, major: 9,
			mebibytes: 81559, generation: 5, width: 16, numa: i / 4, links: 18, version: 6, speed: 26562,
			state: completed, peer: toSwitch,
		})
	}
	return cards
}

func probe(t *testing.T, library string, cards []card, environment ...string) outcome {
	t.Helper()
	var description strings.Builder
	for _, c := range cards {
		description.WriteString(c.String())
	}
	child := exec.Command(os.Args[0])
	child.Env = append(environment, childVariable+"=1", "MXCOMM_NVML_LIBRARY="+library, "STANDIN_GPUS="+description.String())
	child.Stderr = os.Stderr
	output, err := child.Output()
	if err != nil {
		t.Fatalf("the probe ended its process: %v", err)
	}
	var o outcome
	if err := json.Unmarshal(output, &o); err != nil {
		t.Fatal(err)
	}
	return o
}

// cluster probes hosts that are copies of cards, after change, and joins them
// into a job with a rank on each device.
func cluster(t *testing.T, library string, hosts int, cards []card, change func(host int, c *card), environment ...string) *topology.Job {
	t.Helper()
	var parts []*topology.Job
	for host := range hosts {
		own := append([]card{}, cards...)
		for i := range own {
			if own[i].uuid = uuid(host, i); change != nil {
				change(host, &own[i])
			}
		}
		o := probe(t, library, own, environment...)
		if o.Error != "" {
			t.Fatal(o.Error)
		}
		part := &topology.Job{Hosts: []topology.Host{{Name: fmt.Sprint("host", host)}}, Devices: o.Devices}
		for i := range o.Devices {
			part.Ranks = append(part.Ranks, topology.Rank{Device: &i})
		}
		parts = append(parts, part)
	}
	job, err := topology.Merge(parts...)
	if err != nil {
		t.Fatal(err)
	}
	return job
}
