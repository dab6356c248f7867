package driver_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/mxcomm/mxcomm/internal/gpu/dl"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func TestDevices(t *testing.T) {
	drivertest.Use(t)
	for _, want := range []driver.Info{
		{Platform: "cuda", UUID: "GPU-30313233-3435-3637-3839-616263646532", Arch: "sm_90"},
		{Platform: "hip", UUID: "GPU-0123456789abcde2", Arch: "gfx942"},
	} {
		want.Index, want.Name, want.PCI, want.Multiprocessors = 2, "Stand-in GPU", "0000:1c:00.0", 1
		if got, err := driver.Devices(want.Platform); err != nil || len(got) != 8 || got[2] != want {
			t.Errorf("got %v, %v, want 8 devices with %v", got, err, want)
		}
	}
}

func TestOpenErrors(t *testing.T) {
	standIn := drivertest.Use(t)
	expect := func(index int, unavailable bool, text string) {
		t.Helper()
		_, err := driver.Open("hip", index)
		if err == nil || !strings.Contains(err.Error(), text) || errors.Is(err, driver.ErrUnavailable) != unavailable {
			t.Errorf("got %v, want an error with %q that is ErrUnavailable: %v", err, text, unavailable)
		}
	}
	expect(8, false, "no hip device 8: 8 visible")
	expect(-1, false, "no hip device -1")
	drivertest.Setting(t, "devices").Store(0)
	expect(0, true, "no device")

	link := filepath.Join(t.TempDir(), "libamdhip64.so")
	t.Setenv("MXCOMM_HIP_LIBRARY", link)
	expect(0, false, "MXCOMM_HIP_LIBRARY: "+link)
	if err := os.Symlink(standIn, link); err != nil {
		t.Fatal(err)
	}
	expect(0, true, "hipInit: no device (status 100)")
	t.Setenv("MXCOMM_HIP_LIBRARY", "libc.so.6")
	expect(0, false, "lacks hipInit")
}

func TestInvalidDeviceAtStartMeansNoGPUOnHIPAlone(t *testing.T) {
	// Only the calls that start the driver are replaced; the stand-in has the rest.
	standIn, library := drivertest.Use(t), filepath.Join(t.TempDir(), "driver.so")
	compile := exec.Command("c++", "-shared", "-fPIC", "-Wl,--no-as-needed", standIn, "-x", "c", "-", "-o", library)
	compile.Stdin = strings.NewReader("int hipInit(unsigned f) { return 101; } int cuInit(unsigned f) { return 101; }")
	if text, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	t.Setenv("MXCOMM_HIP_LIBRARY", library)
	t.Setenv("MXCOMM_CUDA_LIBRARY", library)
	for platform, unavailable := range map[string]bool{"hip": true, "cuda": false} {
		if _, err := driver.Devices(platform); err == nil || !strings.Contains(err.Error(), "status 101") || errors.Is(err, driver.ErrUnavailable) != unavailable {
			t.Errorf("%s: got %v", platform, err)
		}
	}
}

func TestDoRestoresTheCallersContext(t *testing.T) {
	handle, _, err := dl.Open(drivertest.Use(t))
	if err != nil {
		t.Fatal(err)
	}
	for platform, symbol := range map[string]string{"cuda": "cuCtxGetCurrent", "hip": "hipGetDevice"} {
		var get func(*int64) int32
		purego.RegisterLibFunc(&get, handle, symbol)
		current := func() (id int64) { get(&id); return id }
		outer, err1 := driver.Open(platform, 1)
		inner, err2 := driver.Open(platform, 5)
		if err := errors.Join(err1, err2); err != nil {
			t.Fatal(err)
		}
		failure := errors.New("failure")
		var before, during, after int64
		err := outer.Do(func() error {
			before = current()
			defer func() { after = current() }()
			return inner.Do(func() error { during = current(); return failure })
		})
		if !errors.Is(err, failure) || during != before+4 || after != before {
			t.Errorf("%s: contexts %d, %d, %d and error %v", platform, before, during, after, err)
		}
	}
}
