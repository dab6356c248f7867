package files

import (
	"math"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

// twoHosts has two ranks on each, and a network that is faster than the link inside
// a host. The codec takes a second for the 4096 values of gaussian.f32.
const twoHosts = `{"version": 1, "hosts": [{"name": "a"}, {"name": "b"}],
	"ranks": [{"host": 0}, {"host": 1}, {"host": 0}, {"host": 1}],
	"links": [{"class": "host", "bandwidth": 16, "pairs": [["0", "2"], ["1", "3"]]},
		{"class": "network", "bandwidth": 1024, "latency": 0.5, "pairs": [["0", "1"], ["0", "3"], ["2", "1"], ["2", "3"]]}],
	"codecs": [{"name": "mx4:16", "bytes_per_value": 0.5625, "error": 0.11, "encode": 32768, "decode": 32768}]}`

func TestSavingsCountsOnlyBytesBetweenDomains(t *testing.T) {
	type prediction struct {
		Between float64 `json:"between_bytes"`
		Inside  float64 `json:"inside_bytes"`
		Stock   float64 `json:"stock_between_bytes"`
		Seconds float64
		BF16    float64 `json:"bf16_seconds"`
	}
	const raw, encoded = 16384.0, 2304.0
	args := []string{"savings", "--topology", write(t, "topology.json", []byte(twoHosts)), vectors + "gaussian.f32"}
	for flags, want := range map[string]struct{ between, inside, stock, work, latency float64 }{
		"--link 1024B/s":                               {encoded / 2, encoded / 4, raw / 2, 1, 0},
		"--collective all-reduce":                      {encoded / 2, (raw + encoded) / 2, raw * 3 / 4, 1.5, 1},
		"--collective Reduce_Scatter":                  {encoded / 4, raw / 2, raw * 3 / 8, 0.5, 0.5},
		"--collective all-gather":                      {encoded / 4, encoded / 2, raw * 3 / 8, 1, 0.5},
		"--collective all-reduce --ranks 8":            {encoded * 7 / 4, 0, raw * 7 / 4, 2, 1},
		"--link 1024B/s --ranks 32 --ranks-per-host 8": {encoded * 3 / 4, encoded * 7 / 32, raw * 3 / 4, 1, 0},
		"--link 1024B/s --ranks 32 --ranks-per-host 8 --collective all-reduce": {encoded * 3 / 16, (raw + encoded) * 7 / 8, raw * 31 / 128, 1.125, 0},
	} {
		got := clitest.JSON[[]prediction](t, append(args, strings.Fields("--json "+flags)...)...)[0]
		if got.Between != want.between || got.Inside != want.inside || got.Stock != want.stock ||
			math.Abs(got.Seconds-(want.latency+want.work+want.between/1024)) > 1e-9 || math.Abs(got.BF16-(want.latency+want.stock/2/1024)) > 1e-9 {
			t.Errorf("%s: got %+v, want %+v", flags, got, want)
		}
	}
	stdout, _ := clitest.Run(t, append(args, "--collective", "all-reduce")...)
	for _, want := range []string{"mx4:16 9,344 1,152 10.67x 5.33x", "Predicted all-reduce", "In a stock ring, float32 takes 13 s and bf16 7 s"} {
		if !strings.Contains(strings.Join(strings.Fields(stdout), " "), want) {
			t.Errorf("no %q in\n%s", want, stdout)
		}
	}
}

func TestSavingsTakesAReductionsTensorAsFlat(t *testing.T) {
	rows := clitest.JSON[[]row](t, "savings", "--json", "--codec", "mx4:16", "--link", "1gbit", "--collective", "all-reduce", "--tensor", "f32", samples+"model.safetensors")
	// 35 values, which take five groups as rows of 7.
	if len(rows) != 1 || rows[0].EncodedBytes != 3*9 || rows[0].Seconds <= 0 {
		t.Errorf("got %+v", rows)
	}
}

func TestSavingsRefusesImpossibleJobs(t *testing.T) {
	for flags, want := range map[string]string{
		"--collective all-reduce":                    "need --link",
		"--ranks-per-host 8":                         "need --link",
		"--link 1gbit --collective broadcast":        "is not one of [all-to-all all-reduce",
		"--link 1gbit --ranks-per-host 0":            "at least 1",
		"--link 1gbit --ranks 12 --ranks-per-host 8": "12 ranks do not fill hosts of 8",
		"--link 1gbit --ranks 8 --ranks-per-host 8":  "nothing crosses the link",
	} {
		clitest.Fail(t, want, append(strings.Fields("savings "+flags), samples+"vector.npy")...)
	}
}
