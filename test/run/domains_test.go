package run

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

// inTwoDomains runs a command as four ranks, and returns what rank 0 printed.
func inTwoDomains(t *testing.T, args ...string) string {
	t.Helper()
	var commands [][]string
	for _, domain := range []string{"a", "b", "a", "b"} {
		commands = append(commands, append([]string{"env", "MXCOMM_DOMAIN=" + domain, clitest.Path}, args...))
	}
	outputs, failed := job(t, len(commands), commands...)
	if failed > 0 {
		t.Fatalf("mxcomm %q: %q", args, outputs)
	}
	return outputs[0]
}

func parse[T any](t *testing.T, output string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(output), &value); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return value
}

func TestRunTellsBytesBetweenDomainsFromThoseInside(t *testing.T) {
	args := strings.Fields("run --batch 8,8,8,8 --dims 64,64,64,64 --steps 1")
	const values = 8 * 64 // for one peer, each way
	const encoded = values/8*5 + values/16*9
	r := parse[report](t, inTwoDomains(t, append(args, "--json")...))
	if r.Domains != 2 || r.Between != 2*encoded || r.Inside != encoded || r.Stock != 2*2*4*values {
		t.Errorf("two domains: got %+v", r)
	}
	if table := strings.Join(strings.Fields(inTwoDomains(t, args...)), " "); !strings.Contains(table, "between them 1.2 KiB 6.74x 3.37x inside them 608 B") {
		t.Errorf("got %s", table)
	}
	r = clitest.JSON[report](t, append(args, "--json", "--local", "4")...)
	if r.Domains != 1 || r.Between != 0 || r.Inside != 4*3*encoded || r.Stock != 0 {
		t.Errorf("one domain: got %+v", r)
	}
}

func TestBenchReductionsInTwoDomains(t *testing.T) {
	const values = 1 << 16
	for collective, phases := range map[string]int64{"all-reduce": 2, "reduce-scatter": 1, "all-gather": 1} {
		args := []string{"bench", "exchange", "--collective", collective, "--min", "256K", "--max", "256K", "--steps", "1"}
		lines := parse[[]report](t, inTwoDomains(t, append(args, "--json")...))
		if len(lines) != 3 {
			t.Fatalf("%s: got %+v", collective, lines)
		}
		for i, want := range []struct {
			codec   string
			encoded int64
			error   float64
		}{{"none", 4 * values, 0}, {"bf16", 2 * values, 0.0017}, {"mx4:16", values / 16 * 9, 0.11}} {
			// Each of the two domains sends half of the tensor, where a ring sends three quarters.
			r, expected := lines[i], want.error*math.Sqrt(float64(phases))
			if r.ForwardCodec != want.codec || r.Size != 4*values || r.Between != phases*want.encoded || r.Stock != phases*6*values ||
				r.Inside <= 0 || r.Inside+r.Between != r.Encoded || r.Wrong != 0 || math.Abs(r.ForwardError-expected) > 0.15*expected+1e-6 {
				t.Errorf("%s in %s: got %+v", collective, want.codec, r)
			}
		}
		table := inTwoDomains(t, args...)
		for _, word := range []string{collective + ", 4 ranks in 2 domains", fmt.Sprint(" ", lines[2].Between, " "), "10.67x\n"} {
			if !strings.Contains(table, word) {
				t.Errorf("no %q in\n%s", word, table)
			}
		}
	}
}

func TestBenchReductionsOnEveryDevice(t *testing.T) {
	nccltest.Use(t)
	for _, collective := range []string{"all-reduce", "Reduce_Scatter", "all-gather"} {
		var onHost []float64
		for _, flags := range []string{"", "--device cuda", "--device hip --transport nccl"} {
			var errors []float64
			for _, r := range clitest.JSON[[]report](t, strings.Fields("bench exchange --json --local 3 --min 4 --max 40K --factor 100 --steps 1 "+
				"--codec e5m2,rot4,mx4:16 --collective "+collective+" "+flags)...) {
				errors = append(errors, r.ForwardError)
			}
			if onHost == nil {
				onHost = errors
			}
			// The first size has shards of one value, which travel exactly.
			if len(errors) != 9 || slices.Min(errors[3:]) <= 0 || !slices.Equal(errors, onHost) {
				t.Errorf("%s %s: the errors are %v, and on the host %v", collective, flags, errors, onHost)
			}
		}
	}
}

func TestBenchReductionsRefuse(t *testing.T) {
	for words, args := range map[string]string{
		"want one of pooled, all-reduce": "--collective broadcast",
		"has no backward pass":           "--collective all-reduce --codec mx4:8/mx4:16",
		"--width is for pooled":          "--collective all-gather --width 8",
	} {
		clitest.Fail(t, words, strings.Fields("bench exchange --local 2 "+args)...)
	}
}
