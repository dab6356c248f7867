package gpucodec

import (
	"errors"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func open(t *testing.T, platform string) *Device {
	t.Helper()
	d, err := Open(platform, 0)
	if errors.Is(err, driver.ErrUnavailable) {
		t.Skipf("not run on hardware: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { check(d.Close()) })
	return d
}

// everywhere runs a test on the stand-in's waves of 32 and 64 lanes, and on any real GPU.
func everywhere(t *testing.T, test func(*testing.T, *Device)) {
	for _, platform := range []string{"cuda", "hip"} {
		t.Run("stand-in/"+platform, func(t *testing.T) {
			drivertest.Use(t)
			test(t, open(t, platform))
		})
		t.Run("hardware/"+platform, func(t *testing.T) { test(t, open(t, platform)) })
	}
}

func alloc(t *testing.T, d *Device, size int) uintptr {
	address := must(d.context.Alloc(size))
	t.Cleanup(func() { check(d.context.Free(address)) })
	return address
}

func parse(name string) format.Spec { return must(format.Parse(name)) }

func row(n int) []format.Piece { return []format.Piece{{Rows: 1, Cols: n}} }
