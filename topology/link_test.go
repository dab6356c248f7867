package topology_test

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"github.com/mxcomm/mxcomm/topology"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line can still change it
		panic(err)
	}
	m.Run()
}

// gpuCodecs are about as fast as a large GPU's kernels.
var gpuCodecs = []topology.Codec{
	{Name: "none", BytesPerValue: 4, Encode: 2e12, Decode: 2e12},
	{Name: "mx4:16", BytesPerValue: 0.5625, Error: 0.11, Encode: 3e12, Decode: 3e12},
	{Name: "bf16", BytesPerValue: 2, Error: 0.0017, Encode: 2.5e12, Decode: 2.5e12},
	{Name: "int8:32", BytesPerValue: 1.125, Error: 0.0054, Encode: 3e12, Decode: 3e12},
}

// racks returns each rank's part of a job on trays of four GB300, 18 to a rack.
func racks(ranks int) (parts []*topology.Job) {
	for rank := range ranks {
		host := topology.Host{Name: fmt.Sprint("tray", rank/4), NICs: []topology.NIC{{Name: "management", Bandwidth: 125e6}}}
		part := &topology.Job{Ranks: []topology.Rank{{Device: new(rank % 4)}}, Codecs: gpuCodecs}
		for i := range 4 {
			host.NICs = append(host.NICs, topology.NIC{Name: fmt.Sprint("mlx5_", i), RDMA: true, Bandwidth: 100e9})
			part.Devices = append(part.Devices, topology.Device{
				Platform: "cuda", Index: i, Name: "NVIDIA GB300", Arch: "sm_103", UUID: fmt.Sprintf("GPU-%d-%d", rank/4, i),
				PCI: fmt.Sprintf("%04x:06:00.0", i), PCIe: topology.PCIe{Generation: 6, Width: 16},
				NVLink: topology.NVLink{Version: "5", Links: 18, SwitchLinks: 18, SwitchBandwidth: 900e9, Cluster: fmt.Sprint("rack", rank/72)},
			})
		}
		part.Hosts = []topology.Host{host}
		parts = append(parts, part)
	}
	return parts
}

func merge(t rapid.TB, parts ...*topology.Job) *topology.Job {
	t.Helper()
	job, err := topology.Merge(parts...)
	if err != nil {
		t.Fatal(err)
	}
	return job
}

func TestTwoRacks(t *testing.T) {
	job := merge(t, racks(144)...)
	want := []topology.Link{
		{Class: topology.OverNVLink, Bandwidth: 900e9, Peers: 71, Pairs: [][2]string{{"0-71", "0-71"}, {"72-143", "72-143"}}},
		{Class: topology.OverNetwork, Bandwidth: 100e9, Peers: 72, Pairs: [][2]string{{"0-71", "72-143"}}},
	}
	if !reflect.DeepEqual(job.Links, want) || len(job.Hosts) != 36 || len(job.Devices) != 144 {
		t.Errorf("%d hosts, %d devices, links %+v", len(job.Hosts), len(job.Devices), job.Links)
	}
	if slowest, err := job.Slowest(); err != nil || slowest.Class != topology.OverNetwork {
		t.Errorf("slowest: %+v, %v", slowest, err)
	}
}

func TestRanksInHostMemoryShareOneNIC(t *testing.T) {
	parts := racks(8)
	for _, part := range parts {
		part.Ranks[0].Device = nil
	}
	job := merge(t, parts...)
	near, far := job.Links[job.Between(0, 3)], job.Links[job.Between(0, 4)]
	if near.Class != topology.SameHost || near.Bandwidth != 0 || far.Class != topology.OverNetwork || far.Bandwidth != 25e9 {
		t.Errorf("near %+v, far %+v", near, far)
	}
}

func TestMergeJoinsViewsOfOneHost(t *testing.T) {
	parts := racks(3)
	parts[2].Ranks[0].Device = new(1)
	for _, part := range parts { // each rank is shown its own GPU alone
		for i := range part.Devices {
			part.Devices[i].Index = -1
		}
		part.Devices[*part.Ranks[0].Device].Index = 0
	}
	parts[1].Codecs = append([]topology.Codec{{Name: "none", BytesPerValue: 4, Encode: 1e9, Decode: 9e12}}, gpuCodecs[1:]...)
	job := merge(t, parts...)
	if len(job.Devices) != 4 || job.Devices[1].Index != 0 || job.Devices[3].Index != -1 {
		t.Errorf("devices %+v", job.Devices)
	}
	if job.Links[job.Between(0, 1)].Class != topology.OverNVLink || job.Links[job.Between(2, 1)].Class != topology.SameDevice {
		t.Errorf("links %+v", job.Links)
	}
	if c := job.Codecs[0]; c.Encode != 1e9 || c.Decode != 2e12 || gpuCodecs[0].Encode != 2e12 {
		t.Errorf("codec %+v, from %+v", c, gpuCodecs[0])
	}
}

func TestMergeKeepsWhatAPartMeasured(t *testing.T) {
	all := racks(8)
	first, second := merge(t, all[:4]...), merge(t, all[4:]...)
	second.Links[0].Bandwidth, second.Links[0].Measured = 5e9, true
	job := merge(t, first, second)
	for pair, want := range map[[2]int]float64{{0, 3}: 900e9, {3, 4}: 900e9, {4, 7}: 5e9} {
		if got := job.Links[job.Between(pair[0], pair[1])].Bandwidth; got != want {
			t.Errorf("ranks %v: %g, want %g", pair, got, want)
		}
	}
}

func TestFP8(t *testing.T) {
	for want, devices := range map[string][][]topology.Device{
		"e4m3fnuz": {{{Arch: "gfx942"}}, {{Arch: "gfx942"}, {Arch: "sm_90", Index: -1}}},
		"e4m3fn":   {nil, {{Arch: "gfx950"}}, {{Arch: "gfx942"}, {Arch: "sm_90"}}, {{Arch: "gfx942", Index: -1}}},
	} {
		for _, d := range devices {
			if got := (&topology.Job{Devices: d}).FP8(); got != want {
				t.Errorf("%+v: got %s, want %s", d, got, want)
			}
		}
	}
}

// However ranks are placed, links are symmetric and survive a file.
func TestAnyPlacementSurvivesAFile(t *testing.T) {
	all := racks(160)
	rapid.Check(t, func(t *rapid.T) {
		parts := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) *topology.Job {
			part := *all[rapid.SampledFrom([]int{0, 1, 2, 4, 5, 72, 73, 150}).Draw(t, "rank")]
			if rapid.IntRange(0, 4).Draw(t, "host memory") == 0 {
				part.Ranks = []topology.Rank{{}}
			}
			return &part
		}), 1, 20).Draw(t, "parts")
		job := merge(t, parts...)
		for i := range job.Links { // so that deriving again could not stand in for reading
			job.Links[i].Measured = true
		}
		data, err := json.Marshal(job)
		if err != nil {
			t.Fatal(err)
		}
		again, err := topology.Read(bytes.NewReader(data))
		if err != nil {
			t.Fatal(err)
		}
		for a := range parts {
			for b := range parts {
				if link := job.Between(a, b); link != job.Between(b, a) || link != again.Between(a, b) || (link < 0) != (a == b) {
					t.Fatalf("ranks %d and %d: %d, back %d, read %d", a, b, link, job.Between(b, a), again.Between(a, b))
				}
			}
		}
		if second, _ := json.Marshal(again); !bytes.Equal(data, second) {
			t.Fatalf("wrote\n%s\nthen\n%s", data, second)
		}
	})
}

// BenchmarkPlan1024 does all that a rank does once it has the others' parts.
func BenchmarkPlan1024(b *testing.B) {
	var shared [][]byte
	for _, part := range racks(1024) {
		data, err := json.Marshal(part)
		if err != nil {
			b.Fatal(err)
		}
		shared = append(shared, data)
	}
	for b.Loop() {
		parts := make([]*topology.Job, len(shared))
		for i, data := range shared {
			if err := json.Unmarshal(data, &parts[i]); err != nil {
				b.Fatal(err)
			}
		}
		job := merge(b, parts...)
		plan, err := job.Plan(0.12)
		if err != nil || plan.Codec(job.Between(0, 1023), 1<<20) != "mx4:16" {
			b.Fatal(plan, err)
		}
	}
}
