package rocm

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/topology"
)

var (
	mi300xSPX = machine{gpus: 8, partitions: 1, gpusPerHive: 8, device: 0x74a1, target: 90402, megabytes: 64000, mode: "SPX"}
	mi300xCPX = machine{gpus: 2, partitions: 8, gpusPerHive: 8, device: 0x74a1, target: 90402, mode: "CPX"}
	mi210     = machine{gpus: 8, partitions: 1, gpusPerHive: 4, device: 0x740f, target: 90010, megabytes: 50000}
)

// connected probes a host, and puts a rank on each device.
func connected(t *testing.T, sys string) *topology.Job {
	t.Helper()
	o := probe(t, sys)
	if o.Error != "" {
		t.Fatal(o.Error)
	}
	job := &topology.Job{Hosts: []topology.Host{{}}, Devices: o.Devices}
	for i := range o.Devices {
		job.Ranks = append(job.Ranks, topology.Rank{Device: &i})
	}
	must(t, job.Connect())
	return job
}

func eachLink(job *topology.Job, f func(a, b topology.Device, l topology.Link)) {
	for a := range job.Devices {
		for b := range a {
			f(job.Devices[a], job.Devices[b], job.Links[job.Between(a, b)])
		}
	}
}

func checkPartitions(t *testing.T, sys string, partitions, gpus int) {
	job := connected(t, sys)
	next := map[string]int{}
	for i, d := range job.Devices {
		if d.Index != i || d.Arch != "gfx942" || d.Mode != "CPX" || d.Partition != next[d.PCI] || d.UUID == "" || d.NUMA == nil {
			t.Fatalf("device %d: %+v", i, d)
		}
		next[d.PCI]++
	}
	if len(job.Devices) != partitions || len(next) != gpus || job.FP8() != "e4m3fnuz" {
		t.Fatalf("%d partitions on %d GPUs with %s, want %d on %d", len(job.Devices), len(next), job.FP8(), partitions, gpus)
	}
	eachLink(job, func(a, b topology.Device, l topology.Link) {
		class, bandwidth := topology.OverXGMI, 0.0 // the driver does not know it
		if a.PCI == b.PCI {
			class, bandwidth = topology.SameDevice, 819.2e9
		}
		if l.Class != class || l.Bandwidth != bandwidth {
			t.Fatalf("devices %d and %d: %s at %g", a.Index, b.Index, l.Class, l.Bandwidth)
		}
	})
}

func checkTwoHives(t *testing.T, sys string) {
	job := connected(t, sys)
	hives := map[string]int{}
	for _, d := range job.Devices {
		if hives[d.Hive]++; d.Arch != "gfx90a" || d.Mode != "" || len(d.Peers) != 3 {
			t.Fatalf("%+v", d)
		}
	}
	if len(job.Devices) != 8 || len(hives) != 2 || hives[job.Devices[0].Hive] != 4 || job.FP8() != "e4m3fn" {
		t.Fatalf("hives %v with %s", hives, job.FP8())
	}
	eachLink(job, func(a, b topology.Device, l topology.Link) {
		class, bandwidth := topology.OverPCIe, 16*3938e6
		if a.Hive == b.Hive {
			class, bandwidth = topology.OverXGMI, 50e9
		}
		if l.Class != class || l.Bandwidth != bandwidth {
			t.Fatalf("devices %d and %d: %s at %g", a.Index, b.Index, l.Class, l.Bandwidth)
		}
	})
}

func TestCapturedPartitions(t *testing.T) {
	checkPartitions(t, captured(t, "kfd-mi300x-cpx.tar.gz", "CPX"), 63, 8)
}

func TestCapturedHives(t *testing.T) { checkTwoHives(t, captured(t, "kfd-mi210-two-hives.tar.gz", "")) }

func TestPartitions(t *testing.T) {
	checkPartitions(t, mi300xCPX.build(t), 16, 2)
	newer := mi300xCPX
	newer.partitionInHighBits = true
	checkPartitions(t, newer.build(t), 16, 2)
}

func TestHives(t *testing.T) { checkTwoHives(t, mi210.build(t)) }

func TestFullMesh(t *testing.T) {
	job := connected(t, mi300xSPX.build(t))
	got := job.Devices[5]
	want := topology.Device{
		Platform: "hip", Index: 5, Name: got.Name, Arch: "gfx942", UUID: "GPU-0000000000feed05", PCI: "0000:a0:00.0", Mode: "SPX",
		MemoryBytes: 64 << 30, NUMA: new(1), PCIe: topology.PCIe{Generation: 5, Width: 16}, Hive: "00000000000000a0", Peers: got.Peers,
	}
	if !reflect.DeepEqual(got, want) || got.Name == "" {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	if l := job.Links[0]; len(job.Links) != 1 || l.Class != topology.OverXGMI || l.Bandwidth != 64e9 || l.RankBandwidth() != 448e9 {
		t.Errorf("%+v", job.Links)
	}
}

func TestVisibleDevices(t *testing.T) {
	four := mi300xSPX
	four.gpus = 4
	sys := four.build(t)
	for environment, want := range map[string][]int{
		"ROCR_VISIBLE_DEVICES=3,1":                           {-1, 1, -1, 0},
		"ROCR_VISIBLE_DEVICES=GPU-0000000000FEED02,0":        {1, -1, 0, -1},
		"ROCR_VISIBLE_DEVICES=3,1,2 HIP_VISIBLE_DEVICES=2,0": {-1, -1, 0, 1},
		"CUDA_VISIBLE_DEVICES=2":                             {-1, -1, 0, -1},
		"CUDA_VISIBLE_DEVICES=2 HIP_VISIBLE_DEVICES=1":       {-1, 0, -1, -1},
		"HIP_VISIBLE_DEVICES=":                               {-1, -1, -1, -1},
	} {
		var got []int
		o := probe(t, sys, strings.Fields(environment)...)
		for _, d := range o.Devices {
			got = append(got, d.Index)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v; %s", environment, got, want, o.Error)
		}
	}
}

func TestAbsentIsNotFailed(t *testing.T) {
	if o := probe(t, t.TempDir()); !o.Absent || !strings.Contains(o.Error, "driver is not loaded") {
		t.Errorf("with no driver: %+v", o)
	}
	sys := mi210.build(t)
	must(t, os.RemoveAll(filepath.Join(sys, "class/drm")))
	if o := probe(t, sys); o.Absent || !strings.Contains(o.Error, "rsmi_init") {
		t.Errorf("with a driver that is half there: %+v", o)
	}
}

func TestALibraryThatCannotLoadHasFailed(t *testing.T) {
	garbage := filepath.Join(t.TempDir(), "librocm_smi64.so")
	write(t, garbage, "no library")
	for path, text := range map[string]string{garbage: "file too short", "libc.so.6": "lacks rsmi_init"} {
		t.Setenv("MXCOMM_ROCM_SMI_LIBRARY", path)
		if _, err := Probe(); err == nil || errors.Is(err, topology.ErrAbsent) || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestTargetsOfEveryRelease(t *testing.T) {
	for version, want := range map[uint64]string{
		0x942: "gfx942", 942: "gfx942", 0x950: "gfx950", 0x90a: "gfx90a", 9010: "gfx90a", 0x9010: "gfx90a",
		9008: "gfx908", 0x1100: "gfx1100", 1100: "gfx1100", 0: "",
	} {
		if got := target(version); got != want {
			t.Errorf("%d: got %q, want %q", version, got, want)
		}
	}
}
