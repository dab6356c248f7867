// Package layers holds the imports to the tables in docs/architecture.md.
// python/tests/test_layers.py does the same for Python.
package layers

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/mxcomm/mxcomm"

// heavy libraries stay in the leaf packages that are about them.
var heavy = map[string]string{
	"google.golang.org/grpc":          "grpc",
	"github.com/hashicorp/memberlist": "memberlist",
	"github.com/NVIDIA/go-nvml":       "go-nvml",
	"github.com/prometheus":           "prometheus",
	"github.com/ebitengine/purego":    "purego",
}

// public lists the public packages and heavy libraries that each public package
// may reach, directly or not. The root package and the command may reach anything.
var public = map[string]string{
	"transport":         "",
	"topology":          "",
	"compress":          "",
	"compress/gpu":      "compress purego",
	"transport/grpcnet": "transport grpc",
	"topology/gossip":   "topology memberlist",
	"nvml":              "topology go-nvml",
	"rocm":              "topology purego",
	"all2all":           "compress transport topology",
	"all2all/device":    "all2all compress compress/gpu transport topology purego",
	"cmd/libmxcomm":     "compress compress/gpu topology purego",
}

// internal lists the folders of internal, lowest first. A package imports from
// its own folder and from earlier ones. Single packages are placed the same way.
var internal = []string{
	"raw", "atomicfile", "gpu", "codec", "engine/plan", "engine/bases", "engine/kernels", "engine/peer", "engine/survey", "engine/auto",
	"engine/exchange", "engine/ongpu", "engine/discover", "metrics", "tool", "testutil",
}

// standIns build the kernels' source for tests alone.
var standIns = []string{"gpu/driver/drivertest", "gpu/nccl/nccltest"}

// list returns each package of the module with its imports, or with all that it reaches.
func list(t *testing.T, field string) map[string][]string {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .`+field+` " "}}`, module+"/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	packages := map[string][]string{}
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		packages[paths[0]] = paths[1:]
	}
	return packages
}

func TestPublicImportsPointDown(t *testing.T) {
	checked := 0
	for path, reached := range list(t, "Deps") {
		name := layer(path)
		if name == "" || name == "mxcomm" || name == "cmd/mxcomm" {
			continue
		}
		allowed, ok := public[name]
		if !ok {
			t.Errorf("%s is a public package with no place in the table", name)
		}
		checked++
		for _, path := range reached {
			if other := layer(path); other != "" && !slices.Contains(strings.Fields(allowed), other) || height(path) >= slices.Index(internal, "tool") {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
	if checked < len(public)-1 { // the shared library is absent without cgo
		t.Errorf("checked %d packages of %d", checked, len(public))
	}
}

func TestInternalImportsPointDown(t *testing.T) {
	for path, imports := range list(t, "Imports") {
		name, ours := strings.CutPrefix(path, module+"/internal/")
		if !ours || slices.Contains(standIns, name) {
			continue
		}
		if height(path) < 0 {
			t.Errorf("%s has no place in the table", name)
		}
		for _, other := range imports {
			if height(other) > height(path) {
				t.Errorf("%s imports %s", name, other)
			}
		}
	}
}

func TestPlansNeedOnlyTheFormats(t *testing.T) {
	reached := list(t, "Deps")[module+"/internal/engine/plan"]
	ours := slices.DeleteFunc(slices.Clone(reached), func(path string) bool { return !strings.Contains(path, ".") && path != "net" })
	if !slices.Equal(ours, []string{module + "/internal/codec/format"}) {
		t.Errorf("the planner reaches %v", ours)
	}
}

// height is a package's place in internal, or -1.
func height(path string) int {
	return slices.IndexFunc(internal, func(folder string) bool { return strings.HasPrefix(path+"/", module+"/internal/"+folder+"/") })
}

// layer names a public package or a heavy library, and nothing else.
func layer(path string) string {
	if path == module {
		return "mxcomm"
	}
	if name, ours := strings.CutPrefix(path, module+"/"); ours {
		top, _, _ := strings.Cut(name, "/")
		if slices.Contains([]string{"internal", "examples", "test", "benchmarks"}, top) {
			return ""
		}
		return name
	}
	for prefix, name := range heavy {
		if strings.HasPrefix(path, prefix) {
			return name
		}
	}
	return ""
}
