package discover

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/topology"
)

func TestTheComputeDriverNumbersTheDevices(t *testing.T) {
	partitions := []topology.Device{
		{UUID: "GPU-aa", PCI: "0000:05:00.0", Index: 0}, {UUID: "GPU-aa", PCI: "0000:05:00.0", Partition: 1, Index: 1},
		{UUID: "GPU-aa", PCI: "0000:05:00.0", Partition: 2, Index: 2},
	}
	for name, c := range map[string]struct {
		devices []topology.Device
		usable  []driver.Info
		want    []int
	}{
		"by UUID, in another order": {
			[]topology.Device{{UUID: "GPU-aa", Index: 0}, {UUID: "GPU-bb", Index: 1}, {UUID: "GPU-cc", Index: 2}},
			[]driver.Info{{UUID: "GPU-CC"}, {UUID: "GPU-aa", Index: 1}}, []int{1, -1, 0},
		},
		"by PCI domain": {
			[]topology.Device{{PCI: "0008:06:00.0"}, {PCI: "0009:06:00.0", Index: 1}},
			[]driver.Info{{UUID: "GPU-xx", PCI: "0009:06:00.0"}}, []int{-1, 0},
		},
		"a MIG instance": {
			[]topology.Device{{UUID: "MIG-aa", PCI: "0000:05:00.0"}, {UUID: "MIG-bb", PCI: "0000:05:00.0", Partition: 1, Index: -1}},
			[]driver.Info{{UUID: "GPU-bb", PCI: "0000:05:00.0"}}, []int{-1, 0},
		},
		"a partition by function": {partitions, []driver.Info{{UUID: "GPU-aa", PCI: "0000:05:00.2"}}, []int{-1, -1, 0}},
		"partitions that look alike": {
			partitions, []driver.Info{{UUID: "GPU-aa", PCI: "0000:05:00.0"}, {UUID: "GPU-aa", PCI: "0000:05:00.0", Index: 1}}, []int{0, 1, -1},
		},
		"known to the driver alone": {
			[]topology.Device{{UUID: "GPU-aa", PCI: "0000:05:00.0"}}, []driver.Info{{UUID: "GPU-bb", PCI: "0000:06:00.0"}}, []int{-1, 0},
		},
	} {
		var got []int
		for _, d := range match(slices.Clone(c.devices), c.usable) {
			got = append(got, d.Index)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestNICs(t *testing.T) {
	class := t.TempDir()
	for path, text := range map[string]string{
		"pci/0000:07:00.0/numa_node": "1", "pci/0000:08:00.0/numa_node": "-1", "pci/0000:09:00.0/numa_node": "0",
		"infiniband/mlx5_0/ports/1/state": "4: ACTIVE", "infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)",
		"infiniband/mlx5_1/ports/1/state": "1: DOWN", "infiniband/mlx5_1/ports/1/rate": "10 Gb/sec (4X SDR)",
		"net/ib0/speed": "400000", "net/eth0/speed": "25000", "net/eth1/speed": "-1", "net/veth0/speed": "10000",
		"net/bond0/speed": "50000", "net/bond0/bonding/mode": "802.3ad 4",
	} {
		path = filepath.Join(class, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	for folder, bus := range map[string]string{"infiniband/mlx5_0": "07", "net/ib0": "07", "net/eth0": "08", "net/eth1": "09"} {
		if err := os.Symlink(filepath.Join(class, "pci", "0000:"+bus+":00.0"), filepath.Join(class, folder, "device")); err != nil {
			t.Fatal(err)
		}
	}
	want := []topology.NIC{
		{Name: "mlx5_0:1", RDMA: true, PCI: "0000:07:00.0", NUMA: new(1), Bandwidth: 50e9},
		{Name: "eth0", PCI: "0000:08:00.0", Bandwidth: 25e9 / 8},
		{Name: "eth1", PCI: "0000:09:00.0", NUMA: new(0)},
		{Name: "veth0"},
		{Name: "bond0", Bandwidth: 50e9 / 8},
	}
	if got := describeNICs(class, []string{"ib0", "eth0", "eth1", "veth0", "bond0"}); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}
