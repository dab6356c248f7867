package drivertest

import (
	"errors"
	"io"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Open opens a platform's first device until the test ends. Where there is none, the test is skipped.
func Open[Device io.Closer](t testing.TB, open func(platform string, index int) (Device, error), platform string) Device {
	t.Helper()
	d, err := open(platform, 0)
	if errors.Is(err, driver.ErrUnavailable) {
		t.Skipf("not run on hardware: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := d.Close(); err != nil {
			t.Error(err)
		}
	})
	return d
}
