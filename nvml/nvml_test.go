//go:build cgo && linux

package nvml_test

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/topology"
)

// wantDomains checks that NVLink joins exactly the runs of size ranks.
func wantDomains(t *testing.T, job *topology.Job, ranks, size int, bandwidth float64) {
	t.Helper()
	if len(job.Ranks) != ranks {
		t.Fatalf("%d ranks, want %d", len(job.Ranks), ranks)
	}
	for a := range ranks {
		for b := range a {
			l := job.Links[job.Between(a, b)]
			if together := a/size == b/size; together != (l.Class == topology.OverNVLink) || together && l.Bandwidth != bandwidth {
				t.Fatalf("ranks %d and %d: %s at %g, want domains of %d at %g", a, b, l.Class, l.Bandwidth, size, bandwidth)
			}
		}
	}
}

func checkClusters(t *testing.T, gb300, h100 []card) {
	t.Run("a rack is one domain", func(t *testing.T) {
		wantDomains(t, cluster(t, newDriver(t), 18, gb300, nil), 72, 72, 900e9)
	})
	t.Run("two cliques are two", func(t *testing.T) {
		wantDomains(t, cluster(t, newDriver(t), 18, gb300, func(host int, c *card) { c.clique -= host / 9 }), 72, 36, 900e9)
	})
	t.Run("two clusters are two", func(t *testing.T) {
		other := func(host int, c *card) { c.cluster = fmt.Sprint(1+host/2) + c.cluster[1:] }
		wantDomains(t, cluster(t, newDriver(t), 4, gb300, other), 16, 8, 900e9)
	})
	t.Run("a zero cluster spans no hosts", func(t *testing.T) {
		wantDomains(t, cluster(t, newDriver(t), 3, h100, nil), 24, 8, 450e9)
	})
}

func TestClusters(t *testing.T) { checkClusters(t, gb300Tray(), h100Host()) }

func TestCapturedClusters(t *testing.T) {
	gb300, h100 := capture(t, "qx-gb300.xml", gb300Tray()[0]), capture(t, "qx-h100.xml", h100Host()[0])
	checkClusters(t, gb300, h100)
	got, want := probe(t, newDriver(t), gb300).Devices[2], probe(t, newDriver(t), gb300Tray()).Devices[2]
	want.UUID, want.NUMA, want.NVLink.Cluster = got.UUID, got.NUMA, "00000001-0000-0000-0000-000000000001"
	if !reflect.DeepEqual(got, want) {
		t.Errorf("the capture gives\n%+v\nand our own tray\n%+v", got, want)
	}
}

// capture reads what nvidia-smi -q -x printed on a real host. model supplies
// what that leaves out: compute capability and the state of each NVLink.
func capture(t *testing.T, name string, model card) (cards []card) {
	data, err := os.ReadFile(filepath.Join("../../shared/captures/nvidia", name))
	if os.IsNotExist(err) {
		t.Skip("the captures of real hosts are not beside this checkout")
	}
	var log struct {
		GPUs []struct {
			ID         string `xml:"id,attr"`
			Name       string `xml:"product_name"`
			UUID       string `xml:"uuid"`
			Memory     string `xml:"fb_memory_usage>total"`
			C2C        string `xml:"c2c_mode"`
			Generation int    `xml:"pci>pci_gpu_link_info>pcie_gen>max_link_gen"`
			Width      string `xml:"pci>pci_gpu_link_info>link_widths>max_link_width"`
			State      string `xml:"fabric>state"`
			Status     string `xml:"fabric>status"`
			Clique     int    `xml:"fabric>cliqueId"`
			Cluster    string `xml:"fabric>clusterUuid"`
		} `xml:"gpu"`
	}
	if err := xml.Unmarshal(data, &log); err != nil {
		t.Fatal(err)
	}
	for _, g := range log.GPUs {
		c := model
		c.name, c.uuid, c.generation, c.clique, c.cluster, c.c2c = g.Name, g.UUID, g.Generation, g.Clique, g.Cluster, 0
		if g.C2C == "Enabled" {
			c.c2c = 1
		}
		_, err := fmt.Sscanf(g.ID+" "+g.Memory+" "+g.Width+" "+g.State+" "+g.Status, "%x:%x:00.0 %d MiB %dx Completed Success",
			&c.domain, &c.bus, &c.mebibytes, &c.width)
		if err != nil {
			t.Fatalf("%+v: %v", g, err)
		}
		cards = append(cards, c)
	}
	return cards
}

func TestDescribesAGPU(t *testing.T) {
	cards := gb300Tray()
	cards[2].numa, cards[2].linksDown = 70, 2
	want := topology.Device{
		Platform: "cuda", Index: 2, Name: "NVIDIA GB300", Arch: "sm_103", UUID: uuid(0, 2), PCI: "0018:06:00.0",
		MemoryBytes: 284208 << 20, NUMA: new(70), PCIe: topology.PCIe{Generation: 6, Width: 16}, C2C: true,
		NVLink: topology.NVLink{Version: "5", Links: 16, SwitchLinks: 16, SwitchBandwidth: 800e9, Cluster: rackCluster, Clique: 32766},
	}
	if got := probe(t, newDriver(t), cards).Devices[2]; !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestFabricMustBeReady(t *testing.T) {
	wantDomains(t, cluster(t, newDriver(t), 2, gb300Tray(), func(_ int, c *card) { c.state = 2 }), 8, 4, 900e9)
	wantDomains(t, cluster(t, newDriver(t), 2, gb300Tray(), func(_ int, c *card) { c.status = 999 }), 8, 4, 900e9)
}

func TestOlderDrivers(t *testing.T) {
	wantDomains(t, cluster(t, newDriver(t), 2, gb300Tray(), nil, "STANDIN_FABRIC=2"), 8, 8, 900e9)
	wantDomains(t, cluster(t, newDriver(t), 2, gb300Tray(), nil, "STANDIN_FABRIC=1"), 8, 8, 900e9)
	wantDomains(t, cluster(t, newDriver(t), 2, h100Host(), func(_ int, c *card) { c.speed = 0 }), 16, 8, 450e9)
	wantDomains(t, cluster(t, oldDriver(t), 2, h100Host(), nil), 16, 8, 450e9)
}

func TestBridgedPairs(t *testing.T) {
	cards := h100Host()[:4]
	for i := range cards {
		cards[i].peer, cards[i].links, cards[i].state = i^1, 12, 0
	}
	for _, library := range []string{newDriver(t), oldDriver(t)} {
		job := cluster(t, library, 1, cards, nil)
		wantDomains(t, job, 4, 2, 300e9)
		if l := job.Links[job.Between(0, 2)]; l.Class != topology.OverPCIe || l.Bandwidth != 16*3938e6 {
			t.Errorf("between the pairs: %+v", l)
		}
	}
}

func indices(devices []topology.Device) (all []int) {
	for _, d := range devices {
		all = append(all, d.Index)
	}
	return all
}

func TestVisibleDevices(t *testing.T) {
	for list, want := range map[string][]int{
		"3,1": {-1, 1, -1, 0}, " 2, 0 ": {1, -1, 0, -1}, "": {-1, -1, -1, -1}, "0,-1,2": {0, -1, -1, -1}, "1,4,2": {-1, 0, -1, -1},
		uuid(0, 2) + ",0": {1, -1, 0, -1}, "GPU-a003": {-1, -1, -1, 0}, "GPU-a00": {-1, -1, -1, -1},
	} {
		if got := indices(probe(t, newDriver(t), gb300Tray(), "CUDA_VISIBLE_DEVICES="+list).Devices); !slices.Equal(got, want) {
			t.Errorf("%q: got %v, want %v", list, got, want)
		}
	}
}

func TestMIG(t *testing.T) {
	cards := h100Host()[:2]
	cards[0].mig, cards[0].instances, cards[1].mig = 1, 3, 1
	job := cluster(t, newDriver(t), 1, cards, nil)
	if got := indices(job.Devices); !slices.Equal(got, []int{0, -1, -1, -1}) {
		t.Errorf("indices %v", got)
	}
	d := job.Devices[2]
	if d.Mode != "MIG" || d.Partition != 2 || d.MemoryBytes != 9984<<20 || d.NVLink.Links != 0 || job.Links[job.Between(0, 2)].Class != topology.SameDevice {
		t.Errorf("%+v", d)
	}
	if got := indices(probe(t, newDriver(t), cards, "CUDA_VISIBLE_DEVICES="+d.UUID).Devices); !slices.Equal(got, []int{-1, -1, 0, -1}) {
		t.Errorf("indices by UUID %v", got)
	}
}

func TestAbsentIsNotFailed(t *testing.T) {
	garbage := filepath.Join(t.TempDir(), "libnvidia-ml.so.1")
	if err := os.WriteFile(garbage, []byte("no library"), 0o644); err != nil {
		t.Fatal(err)
	}
	lost := gb300Tray()
	lost[1].handleStatus, lost[2].handleStatus = 15, 4 // lost, and not ours
	for _, c := range []struct {
		got     outcome
		absent  bool
		text    string
		devices int
	}{
		{probe(t, newDriver(t), nil), true, "no GPU", 0},
		{probe(t, newDriver(t), nil, "STANDIN_INIT=9"), true, "driver is not loaded", 0},
		{probe(t, newDriver(t), nil, "STANDIN_INIT=18"), false, "version mismatch", 0},
		{probe(t, newDriver(t), lost), false, "(1): GPU is lost", 2},
		{probe(t, brokenDriver(t), nil), false, "lacks nvmlInit_v2", 0},
		{probe(t, "", nil, "LD_LIBRARY_PATH="+filepath.Dir(garbage)), false, "file too short", 0},
		{probe(t, garbage+".missing", nil), false, "No such file", 0},
	} {
		if c.got.Absent != c.absent || !strings.Contains(c.got.Error, c.text) || len(c.got.Devices) != c.devices {
			t.Errorf("got %+v, want %q, absent %v and %d devices", c.got, c.text, c.absent, c.devices)
		}
	}
}
