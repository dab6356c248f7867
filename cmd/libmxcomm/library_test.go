//go:build cgo

package main

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func run(t *testing.T, program string, args ...string) {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", program, err, out)
	}
}

func TestCClient(t *testing.T) {
	dir, driver := t.TempDir(), drivertest.Use(t)
	library, client := filepath.Join(dir, "libmxcomm.so"), filepath.Join(dir, "client")
	run(t, "go", "build", "-buildvcs=false", "-buildmode=c-shared", "-o", library, ".")
	// The link also fails if the library has undefined symbols, which would stop Python from loading it.
	run(t, "cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-I.", "-o", client, "testdata/client.c", library, driver)
	run(t, client)
}
