package rocm

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/mxcomm/mxcomm/topology"
)

// The real library runs in a child whose /sys is a folder that the test made.
const sysVariable = "MXCOMM_TEST_SYSFS"

type outcome struct {
	Devices []topology.Device
	Error   string
	Absent  bool
}

func TestMain(m *testing.M) {
	sys := os.Getenv(sysVariable)
	if sys == "" {
		m.Run()
		return
	}
	if err := errors.Join(syscall.Mount(sys, "/sys", "", syscall.MS_BIND, ""), syscall.Mount("tmpfs", "/dev/shm", "tmpfs", 0, "")); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(cannotMount)
	}
	devices, err := Probe()
	o := outcome{Devices: devices, Absent: errors.Is(err, topology.ErrAbsent)}
	if err != nil {
		o.Error = err.Error()
	}
	if err := json.NewEncoder(os.NewFile(3, "outcome")).Encode(o); err != nil {
		panic(err)
	}
}

const cannotMount = 77

func lacking(t *testing.T, what string) {
	t.Helper()
	if os.Getenv("MXCOMM_TEST_STRICT") == "1" {
		t.Fatal("needs", what)
	}
	t.Skip("needs", what)
}

func probeOnce(t *testing.T, sys string, environment ...string) outcome {
	t.Helper()
	result, err := os.Create(filepath.Join(t.TempDir(), "outcome"))
	must(t, err)
	defer func() { must(t, result.Close()) }()
	child := exec.Command(os.Args[0])
	for _, name := range []string{"ROCM_PATH", "MXCOMM_ROCM_SMI_LIBRARY", "LD_LIBRARY_PATH"} {
		child.Env = append(child.Env, name+"="+os.Getenv(name))
	}
	child.Env, child.ExtraFiles = append(append(child.Env, environment...), sysVariable+"="+sys), []*os.File{result}
	child.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	output, err := child.CombinedOutput()
	if child.ProcessState == nil || child.ProcessState.ExitCode() == cannotMount {
		lacking(t, fmt.Sprintf("user and mount namespaces: %v %s", err, output))
	} else if err != nil {
		t.Fatalf("the probe ended its process: %v\n%s", err, output)
	}
	var o outcome
	data, err := os.ReadFile(result.Name())
	must(t, errors.Join(err, json.Unmarshal(data, &o)))
	return o
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, format string, arguments ...any) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, fmt.Appendf(nil, format+"\n", arguments...), 0o644))
}

func link(t *testing.T, path, target string) {
	t.Helper()
	relative, err := filepath.Rel(filepath.Dir(path), target)
	must(t, errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(relative, path)))
}

const nodesFolder = "class/kfd/kfd/topology/nodes"

// captured unpacks the kernel driver's tree from a real host.
func captured(t *testing.T, name, mode string) (sys string) {
	archive := filepath.Join("../../shared/captures/amd", name)
	if _, err := os.Stat(archive); err != nil {
		t.Skip("the captures of real hosts are not beside this checkout")
	}
	sys = t.TempDir()
	folder := filepath.Join(sys, filepath.Dir(nodesFolder))
	must(t, os.MkdirAll(folder, 0o755))
	must(t, exec.Command("tar", "-xzf", archive, "-C", folder, "--no-same-owner", `--transform=s,^\(\./\)\?topology/,,`).Run())
	complete(t, sys, mode)
	return sys
}

// A machine is a host of our own making, with two CPU nodes.
type machine struct {
	gpus, partitions, gpusPerHive int
	device, target, megabytes     int // PCI id, KFD's gfx version, and MB/s of an xGMI link
	mode                          string
	partitionInHighBits           bool
}

func (m machine) build(t *testing.T) (sys string) {
	sys = t.TempDir()
	links := map[int]int{}
	connect := func(from, to, kind, weight, megabytes int) {
		write(t, filepath.Join(sys, nodesFolder, fmt.Sprint(from), "io_links", fmt.Sprint(links[from]), "properties"),
			"type %d\nnode_from %d\nnode_to %d\nweight %d\nmin_bandwidth %d\nmax_bandwidth %[5]d\nflags 1", kind, from, to, weight, megabytes)
		links[from]++
	}
	properties := func(node, cores, simds, location, minor, hive, unique int) {
		write(t, filepath.Join(sys, nodesFolder, fmt.Sprint(node), "properties"),
			"cpu_cores_count %d\nsimd_count %d\ngfx_target_version %d\nvendor_id 4098\ndevice_id %d\nlocation_id %d\ndomain 0\n"+
				"array_count 4\nsimd_arrays_per_engine 1\ncu_per_simd_array 10\ndrm_render_minor %d\nhive_id %d\nunique_id %d", cores, simds, m.target*min(simds, 1), m.device, location, minor, hive, unique)
	}
	for cpu := range 2 {
		properties(cpu, 16, 0, 0, 0, 0, 0)
		connect(cpu, 1-cpu, 1, 32, 0)
	}
	for i := range m.gpus * m.partitions {
		gpu, partition, node := i/m.partitions, i%m.partitions, 2+i
		if m.partitionInHighBits {
			partition <<= 28
		}
		// The kernel's order is not that of the PCI addresses.
		properties(node, 0, 152, (0xf0-0x10*gpu)<<8|partition, 128+i, 0xa0+gpu/m.gpusPerHive, 0xfeed00+gpu)
		connect(node, 2*gpu/m.gpus, 2, 20, 64000)
		connect(2*gpu/m.gpus, node, 2, 20, 64000)
		for j := range m.gpus * m.partitions {
			switch other := j / m.partitions; {
			case i == j:
			case other == gpu:
				connect(node, 2+j, 11, 13, 819200)
			case other/m.gpusPerHive == gpu/m.gpusPerHive:
				connect(node, 2+j, 11, 15, m.megabytes)
			}
		}
	}
	complete(t, sys, m.mode)
	return sys
}

// complete adds, to a tree of KFD nodes, the PCI and DRM folders that the
// library walks.
func complete(t *testing.T, sys, mode string) {
	must(t, os.MkdirAll(filepath.Join(sys, "class/hwmon"), 0o755))
	for node := 0; ; node++ {
		folder := filepath.Join(sys, nodesFolder, fmt.Sprint(node))
		text, err := os.ReadFile(filepath.Join(folder, "properties"))
		if os.IsNotExist(err) {
			return
		}
		p := map[string]uint64{}
		for line := range strings.Lines(string(text)) {
			key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
			p[key], _ = strconv.ParseUint(value, 10, 64)
		}
		write(t, folder+"/name", "ip discovery")
		write(t, folder+"/gpu_id", "%d", uint64(1000+node)*min(p["simd_count"], 1))
		if p["simd_count"] == 0 {
			continue
		}
		device := filepath.Join(sys, fmt.Sprint("devices/platform/amdgpu_xcp_", node))
		if location := p["location_id"]; location&0xf0000007 == 0 {
			address := fmt.Sprintf("%04x:%02x:%02x.0", p["domain"], location>>8, location>>3&0x1f)
			device = filepath.Join(sys, "devices/pci0000:00", address)
			write(t, device+"/vendor", "0x1002")
			write(t, device+"/device", "%#x", p["device_id"])
			write(t, device+"/unique_id", "%x", p["unique_id"])
			write(t, device+"/mem_info_vram_total", "%d", 64<<30)
			write(t, device+"/max_link_speed", "32.0 GT/s PCIe")
			write(t, device+"/max_link_width", "16")
			if mode != "" {
				write(t, device+"/current_compute_partition", "%s", mode)
			}
			link(t, filepath.Join(sys, "bus/pci/devices", address), device)
		}
		for _, name := range []string{fmt.Sprint("card", p["drm_render_minor"]-128), fmt.Sprint("renderD", p["drm_render_minor"])} {
			link(t, filepath.Join(device, "drm", name, "device"), device)
			link(t, filepath.Join(sys, "class/drm", name), filepath.Join(device, "drm", name))
		}
	}
}
