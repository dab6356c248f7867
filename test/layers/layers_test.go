// Package layers holds the imports to the table in docs/architecture.md.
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

// may lists the public packages and heavy libraries that each package may
// reach, directly or not. The root package and the command may reach anything.
var may = map[string]string{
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

func TestImportsPointDown(t *testing.T) {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	checked := 0
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		name := layer(paths[0])
		if name == "" || name == "mxcomm" || name == "cmd/mxcomm" {
			continue
		}
		allowed, ok := may[name]
		if !ok {
			t.Errorf("%s is a public package with no place in the table", name)
		}
		checked++
		for _, path := range paths[1:] {
			if reached := layer(path); reached != "" && !slices.Contains(strings.Fields(allowed), reached) {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
	if checked < len(may)-1 { // the shared library is absent without cgo
		t.Errorf("checked %d packages of %d", checked, len(may))
	}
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
