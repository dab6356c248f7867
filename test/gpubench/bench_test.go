// Package gpubench_test runs "mxcomm bench codec" on the stand-in GPUs.
package gpubench_test

import (
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/internal/tool/codecbench"
)

func TestMain(m *testing.M) { clitest.Main(m) }

func TestReportsTheKernelAndTheError(t *testing.T) {
	drivertest.Use(t)
	for _, c := range []struct{ device, dtype, width, kernel string }{
		{"cuda", "float32", "0", "cuda sm_90"},
		{"hip", "bfloat16", "36", "hip gfx942"},
	} {
		results := clitest.JSON[[]codecbench.Result](t, "bench", "codec", "--json", "--codec", "mx4:8",
			"--values", "14400", "--device", c.device, "--dtype", c.dtype, "--width", c.width)
		r := results[0]
		if r.Kernel != c.kernel || r.Values != 14400 || r.RelError < 0.1 || r.RelError > 0.12 ||
			min(r.CopyGBps, r.EncodeGBps, r.DecodeGBps) <= 0 {
			t.Errorf("%+v gave %+v", c, r)
		}
	}
}

func TestNamesADriverThatIsMissing(t *testing.T) {
	t.Setenv("MXCOMM_CUDA_LIBRARY", "absent.so")
	clitest.Fail(t, "MXCOMM_CUDA_LIBRARY: absent.so", "bench", "codec", "--device", "cuda")
}
