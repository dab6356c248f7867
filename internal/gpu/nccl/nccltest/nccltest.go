// Package nccltest gives tests a stand-in for NCCL and RCCL.
package nccltest

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

//go:embed standin/nccl.cc
var source string

// Use makes stand-ins the GPU driver and the NCCL of this test and its children.
// It is release 2.18.5, whose rules are the strictest, unless
// MXCOMM_TEST_NCCL_RELEASE holds another's number.
func Use(t testing.TB) {
	t.Helper()
	drivertest.Use(t)
	folder := t.TempDir()
	library := filepath.Join(folder, "libnccl.so")
	compile := exec.Command("c++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library)
	compile.Stdin = strings.NewReader(source)
	if text, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("build the stand-in for NCCL: %v\n%s", err, text)
	}
	t.Setenv("MXCOMM_NCCL_LIBRARY", library)
	t.Setenv("MXCOMM_TEST_NCCL_FOLDER", folder)
}

// Calls counts the calls of all ranks, as init, send, recv, gather, destroy and abort.
type Calls map[string]int

// CallsBySize returns the calls since Use, by the number of ranks in their communicator.
func CallsBySize(t testing.TB) map[int]Calls {
	t.Helper()
	files, _ := filepath.Glob(filepath.Join(os.Getenv("MXCOMM_TEST_NCCL_FOLDER"), "*", "calls"))
	bySize := map[int]Calls{}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Error(err)
		}
		for line := range strings.Lines(string(text)) {
			var size int
			var call string
			if _, err := fmt.Sscan(line, &size, &call); err != nil {
				continue // A rank is still writing this line.
			}
			if bySize[size] == nil {
				bySize[size] = Calls{}
			}
			bySize[size][call]++
		}
	}
	return bySize
}
