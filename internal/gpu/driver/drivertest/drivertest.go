// Package drivertest gives tests a stand-in for the CUDA driver and the HIP
// runtime. It runs the real kernel source on the CPU, on waves of 32 lanes for
// CUDA and 64 for HIP, at a few million values a second. It has eight devices,
// whose memory is the host's, and work is done by the time that it is enqueued.
// So a kernel that waits for another process holds the thread that launched it.
package drivertest

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/dl"
)

//go:embed standin
var standIn embed.FS

// Use makes the stand-in the driver of both platforms until the test ends, in
// child processes too, and returns its path.
func Use(t testing.TB) string {
	t.Helper()
	Tool(t, "c++")
	path, err := Library()
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("MXCOMM_CUDA_LIBRARY", path)
	t.Setenv("MXCOMM_HIP_LIBRARY", path)
	return path
}

// Tool returns the path of a program, or skips the test if it is missing.
// With MXCOMM_TEST_STRICT=1, the test fails instead.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("MXCOMM_TEST_STRICT") == "1" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip(err)
	}
	return path
}

// Setting is a variable of the stand-in, in this process:
//
//	devices, capability, gfx         what it reports: 8, 90 and 942 at first
//	capturing                        not 0 while a graph is being captured
//	corrupt                          not 0 to flip a bit in each download
//	unmappable                       not 0 to refuse another process's memory
//	unshared                         not 0 to map other memory in its place
//	imex                             0 to refuse fabric handles
//	launches, modules, allocations   counts: so far, loaded and live
//
// It gets its value back when the test ends.
func Setting(t testing.TB, name string) *atomic.Int64 {
	t.Helper()
	handle, _, err := dl.Open(Use(t))
	if err != nil {
		t.Fatal(err)
	}
	var find func(string) *atomic.Int64
	purego.RegisterLibFunc(&find, handle, "standin_setting")
	setting := find(name)
	old := setting.Load()
	t.Cleanup(func() { setting.Store(old) })
	return setting
}

// The fibers' jumps between stacks look like corruption to a fortified longjmp.
var flags = []string{
	"-std=c++20", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-fcf-protection=none",
	"-fno-semantic-interposition", "-Isrc", "-Istandin", "-x", "c++",
}

// Library builds the stand-in, unless the user's cache holds this version, and returns its path.
var Library = sync.OnceValues(func() (string, error) {
	trees := []fs.FS{gpukernel.Sources, standIn}
	version := sha256.New()
	fmt.Fprintln(version, runtime.GOARCH, flags)
	var units []string
	for _, tree := range trees {
		err := fs.WalkDir(tree, ".", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			if filepath.Ext(path) != ".h" {
				units = append(units, path)
			}
			text, err := fs.ReadFile(tree, path)
			fmt.Fprintf(version, "%s %q", path, text)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "mxcomm-test")
	path := filepath.Join(cache, fmt.Sprintf("standin-%.8x.so", version.Sum(nil)))
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	// Other packages' tests may be building it now.
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	folder, err := os.MkdirTemp(cache, "build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(folder)
	if err := errors.Join(os.CopyFS(folder, trees[0]), os.CopyFS(folder, trees[1])); err != nil {
		return "", err
	}
	compile := exec.Command("c++", append(append(flags, units...), "-o", "standin.so", "-ldl")...)
	compile.Dir = folder
	if text, err := compile.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the stand-in driver: %w\n%s", err, text)
	}
	return path, os.Rename(filepath.Join(folder, "standin.so"), path)
})
