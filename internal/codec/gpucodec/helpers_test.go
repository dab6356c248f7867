package gpucodec

import (
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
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

// everywhere runs a test on the stand-in's waves of 32 and 64 lanes, and on any real GPU.
func everywhere(t *testing.T, test func(*testing.T, *Device)) {
	for _, platform := range []string{"cuda", "hip"} {
		t.Run("stand-in/"+platform, func(t *testing.T) {
			drivertest.Use(t)
			test(t, drivertest.Open(t, Open, platform))
		})
		t.Run("hardware/"+platform, func(t *testing.T) { test(t, drivertest.Open(t, Open, platform)) })
	}
}

func alloc(t testing.TB, d *Device, size int) uintptr {
	address := must(d.context.Alloc(size))
	t.Cleanup(func() { check(d.context.Free(address)) })
	return address
}

func parse(name string) format.Spec { return must(format.Parse(name)) }

func row(n int) []format.Piece { return []format.Piece{{Rows: 1, Cols: n}} }
