package bench

import (
	"math"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

func TestMain(m *testing.M) { clitest.Main(m) }

func TestBenchCodec(t *testing.T) {
	t.Setenv("MXCOMM_KERNEL", "scalar")
	for _, shape := range [][]string{nil, {"--width", "16", "--dtype", "BFloat16"}} {
		args := append([]string{"bench", "codec", "--json", "--codec", "MX4:8,fp8", "--values", "16384"}, shape...)
		results := clitest.JSON[[]map[string]any](t, args...)
		if len(results) != 2 {
			t.Fatalf("got %v", results)
		}
		for i, r := range results {
			if r["codec"] != []string{"mx4:8", "e4m3fn:32"}[i] || r["kernel"] != "scalar" || r["values"] != 16384.0 ||
				math.Abs(r["rel_error"].(float64)/[]float64{0.108, 0.023}[i]-1) > 0.1 {
				t.Errorf("got %v", r)
			}
			for _, speed := range []string{"encode_gbps", "decode_gbps", "copy_gbps"} {
				if r[speed].(float64) <= 0 {
					t.Errorf("%s is %v", speed, r[speed])
				}
			}
		}
	}
	if table, _ := clitest.Run(t, "bench", "codec", "--codec", "none", "--values", "1"); !strings.Contains(table, "of copy") {
		t.Errorf("got %q", table)
	}
}

func TestBenchCodecRefuses(t *testing.T) {
	clitest.Fail(t, "valid codecs are", "bench", "codec", "--codec", "mx5")
	clitest.Fail(t, "from 1 to", "bench", "codec", "--values", "0")
	clitest.Fail(t, "width 12", "bench", "codec", "--values", "40", "--width", "12")
	clitest.Fail(t, "bfloat16", "bench", "codec", "--dtype", "int8")
	clitest.Fail(t, "cpu", "bench", "codec", "--device", "tpu")
	t.Setenv("MXCOMM_KERNEL", "mmx")
	clitest.Fail(t, "MXCOMM_KERNEL", "bench", "codec")
}
