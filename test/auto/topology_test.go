// Package auto_test runs "mxcomm topology" and the codec auto as a user would.
package auto_test

import (
	"encoding/json"
	"encoding/xml"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/topology"
)

func TestMain(m *testing.M) { clitest.Main(m) }

func show(t *testing.T, arguments ...string) *topology.Job {
	t.Helper()
	stdout, _ := clitest.Run(t, append([]string{"topology", "--json"}, arguments...)...)
	job, err := topology.Read(strings.NewReader(stdout))
	if err != nil {
		t.Fatal(err)
	}
	return job
}

func write(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func probe(job *topology.Job, name string) topology.Probe {
	probes := job.Hosts[0].Probes
	return probes[slices.IndexFunc(probes, func(p topology.Probe) bool { return p.Name == name })]
}

func needNoGPU(t *testing.T) {
	for _, path := range []string{"/dev/nvidiactl", "/dev/kfd", "/dev/dxg"} {
		if _, err := os.Stat(path); err == nil {
			t.Skip("this host has a GPU")
		}
	}
}

func TestSaysWhatIsAbsent(t *testing.T) {
	needNoGPU(t)
	fields := clitest.JSON[map[string]json.RawMessage](t, "topology", "--json")
	if string(fields["devices"]) != "[]" || string(fields["links"]) != "[]" || len(fields["kernel"]) < len(`"neon"`) {
		t.Errorf("%s", fields)
	}
	job := show(t)
	for _, name := range []string{"nvml", "cuda", "rocm-smi", "hip"} {
		if p := probe(job, name); p.State != topology.Absent || p.Detail == "" {
			t.Errorf("%+v", p)
		}
	}
	if tables, _ := clitest.Run(t, "topology"); !strings.Contains(tables, "No GPU") || !strings.Contains(tables, probe(job, "nvml").Detail) {
		t.Error(tables)
	}
}

func TestSaysWhatHasFailed(t *testing.T) {
	garbage := write(t, "library.so", "no library")
	t.Setenv("MXCOMM_NVML_LIBRARY", garbage)
	t.Setenv("MXCOMM_ROCM_SMI_LIBRARY", garbage)
	job := show(t)
	for _, name := range []string{"nvml", "rocm-smi"} {
		if p := probe(job, name); p.State != topology.Failed || !strings.Contains(p.Detail, "file too short") {
			t.Errorf("%+v", p)
		}
	}
}

func TestWithoutCgo(t *testing.T) {
	command := exec.Command("go", "run", "-buildvcs=false", "github.com/mxcomm/mxcomm/cmd/mxcomm", "topology")
	command.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := command.CombinedOutput(); err != nil || !strings.Contains(string(output), "absent  this program was built without cgo") {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestARankOnEachGPU(t *testing.T) {
	needNoGPU(t)
	drivertest.Use(t)
	job := show(t)
	if len(job.Ranks) != 16 || job.Devices[*job.Ranks[15].Device].Index != 7 || probe(job, "gpu kernels").State != topology.Found || job.Codecs[0].Encode == 0 {
		t.Errorf("%+v", job)
	}
}

func hostFile(t *testing.T, name string) string {
	quoted, _ := json.Marshal(name)
	return write(t, "host.json", fmt.Sprintf(`{"version": 1, "hosts": [{"name": %s}], "ranks": [{"host": 0}], "codecs": [
		{"name": "none", "bytes_per_value": 4, "error": 0, "encode": 2e10, "decode": 2e10},
		{"name": "mx4:8", "bytes_per_value": 0.625, "error": 0.108, "encode": 4e9, "decode": 4e9}]}`, quoted))
}

func TestPlansAwayFromTheCluster(t *testing.T) {
	a, b := hostFile(t, "a"), hostFile(t, "b")
	if tables, _ := clitest.Run(t, "topology", a, b); !strings.Contains(tables, "No plan: the bandwidth of the network link is unknown") {
		t.Error(tables)
	}
	for flags, want := range map[string]string{"--link 1Gbit": "mx4:8", "--link 400Gbit": "none", "--link 1Gbit --max-error 5%": "none"} {
		job := show(t, append(strings.Fields(flags), a, b)...)
		if got := job.Plans[0].Codec(0, 1<<20); got != want {
			t.Errorf("%s: got %s, want %s", flags, got, want)
		}
	}
	planned, _ := clitest.Run(t, "topology", "--json", "--link", "1Gbit", "--max-error", "0.2", a, b)
	if again, _ := clitest.Run(t, "topology", "--json", write(t, "plan.json", planned)); again != planned {
		t.Errorf("wrote\n%s\nthen\n%s", planned, again)
	}
	edited := write(t, "plan.json", strings.Replace(planned, `"bandwidth": 125000000`, `"bandwidth": 5e10`, 1))
	if saved, fresh := show(t, edited).Plans[0], show(t, "--replan", edited).Plans[0]; saved.Codec(0, 1<<20) != "mx4:8" || fresh.Codec(0, 1<<20) != "none" {
		t.Errorf("as saved %+v, anew %+v", saved, fresh)
	}
}

func TestRefusesWhatItCannotDo(t *testing.T) {
	a, b := hostFile(t, "a"), hostFile(t, "b")
	clitest.Fail(t, "no such file", "topology", a+".missing")
	clitest.Fail(t, "not a topology file", "topology", write(t, "other.json", "{}"))
	clitest.Fail(t, "is not a fraction", "topology", "--max-error", "3")
	clitest.Fail(t, "is unknown", "topology", "--max-error", "0.1", a, b)
	clitest.Fail(t, "no two ranks here talk over a network", "topology", "--link", "1Gbit", a)
	clitest.Fail(t, "take no file", "topology", "--local", "2", a)
	clitest.Fail(t, "add --job or --local", "topology", "--device", "cuda")
}

func TestNamesStayText(t *testing.T) {
	const name = `a"] b\N &lt; {`
	arguments := []string{"topology", "--link", "1Gbit", hostFile(t, name), hostFile(t, "\x1b[2J\tb\n")}
	if tables, _ := clitest.Run(t, arguments...); strings.Contains(tables, "\x1b") || !strings.Contains(tables, name) {
		t.Errorf("%q", tables)
	}
	graph, _ := clitest.Run(t, append(arguments, "--dot")...)
	dot := exec.Command(drivertest.Tool(t, "dot"), "-Tsvg")
	dot.Stdin = strings.NewReader(graph)
	picture, err := dot.Output()
	var svg struct {
		Texts []string `xml:"g>g>text"`
	}
	if err != nil || xml.Unmarshal(picture, &svg) != nil {
		t.Fatalf("%v\n%s", err, graph)
	}
	for _, want := range []string{name, "rank 1", "network", "mx4:8"} {
		if !slices.Contains(svg.Texts, want) {
			t.Errorf("%q is not among %q", want, svg.Texts)
		}
	}
}

func TestMeasuresALocalJob(t *testing.T) {
	job := show(t, "--local", "2")
	if l := job.Links[0]; len(job.Hosts) != 1 || len(job.Ranks) != 2 || l.Class != topology.SameHost || !l.Measured || len(job.Plans) != 1 || job.Ranks[1].Route != "shared memory" {
		t.Errorf("%+v", job)
	}
}

func TestMeasuresAJobOnGPUs(t *testing.T) {
	needNoGPU(t)
	drivertest.Use(t)
	// Without NCCL, the bytes leave from host memory, at the pace of the GPU's codecs.
	job := show(t, "--local", "2", "--device", "hip", "--timeout", "5m")
	if l := job.Links[0]; l.Class != topology.SameHost || !l.Measured || job.Codecs[len(job.Codecs)-1].Encode > 500e6 {
		t.Errorf("links %+v, codecs %+v", job.Links, job.Codecs)
	}
}
