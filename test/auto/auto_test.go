package auto_test

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
	"github.com/mxcomm/mxcomm/topology"
)

// onTwoHosts runs the command as two ranks on each, and returns rank 0's JSON.
func onTwoHosts[T any](t testing.TB, rate bitrate.Rate, arguments ...string) (value T) {
	t.Helper()
	var first bytes.Buffer
	hosts := labtest.New(t, lab.Config{Hosts: 2, Rate: rate})
	err := hosts.Run(t.Context(), lab.Job{
		Command: append([]string{clitest.Path}, arguments...), RanksPerHost: 2, Stderr: os.Stderr,
		Stdout: func(rank int) io.Writer {
			if rank > 0 {
				return io.Discard
			}
			return &first
		},
	})
	if err == nil {
		err = json.Unmarshal(first.Bytes(), &value)
	}
	if err != nil {
		t.Fatal(err)
	}
	return value
}

type report struct {
	Codec   string  `json:"forward_codec"`
	Raw     int     `json:"raw_bytes"`
	Encoded int     `json:"encoded_bytes"`
	Error   float64 `json:"forward_rel_error"`
	Wrong   int     `json:"wrong_values"`
	Seconds float64 `json:"step_seconds"`
}

func TestCompressesBetweenHostsAndRepeatsItself(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plan.json")
	t.Setenv("MXCOMM_AUTO_PLAN", path)
	run := strings.Fields("run --json --timeout 5m --steps 1 --forward auto --backward auto --dims 256,256,256,256 --batch 1024,1024,1024,1024")
	// So slow a link that no load on the CPUs can change the choice.
	measured := onTwoHosts[report](t, 100e6, run...)
	job, err := topology.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	near, far := job.Between(2, 3), job.Between(1, 2)
	if len(job.Hosts) != 2 || job.Links[near].Class != topology.SameHost || job.Links[far].Class != topology.OverNetwork {
		t.Fatalf("%d hosts, links %+v", len(job.Hosts), job.Links)
	}
	// Two ranks share 12.5 MB/s.
	if codec, speed := job.Plans[0].Codec(far, 1<<18), job.Links[far].Bandwidth; !strings.HasPrefix(codec, "mx4") && codec != "rot4" || speed > 8e6 {
		t.Errorf("%s at %g bytes a second", codec, speed)
	}
	if measured.Wrong != 0 || 2*measured.Encoded > measured.Raw {
		t.Errorf("%+v", measured)
	}
	pinned := onTwoHosts[report](t, 0, run...)
	if pinned.Seconds = measured.Seconds; pinned != measured {
		t.Errorf("measured %+v, pinned %+v", measured, pinned)
	}
}

// BenchmarkAuto reports the time of auto over that of the fastest fixed codec.
// The codecs take turns, and each counts with its median turn.
func BenchmarkAuto(b *testing.B) {
	const turns = 9
	sweep := func(size string) []string {
		const wide, narrow = "none,bf16,e4m3fn,int8:128,", "mx4:8,mx4:16,mx4:32,auto,"
		codecs := strings.Repeat(wide+narrow, turns)
		if strings.HasSuffix(size, "MiB") { // the wide ones are far behind here, and slow to run
			codecs = wide + strings.Repeat(narrow, turns)
		}
		codecs = strings.TrimSuffix(codecs, ",")
		return []string{"bench", "exchange", "--json", "--min", size, "--max", size, "--codec", codecs}
	}
	for _, size := range []string{"4KiB", "256KiB", "4MiB", "32MiB"} {
		b.Run("1gbit/"+size, func(b *testing.B) { compare(b, onTwoHosts[[]report](b, 1e9, sweep(size)...)) })
		b.Run("loopback/"+size, func(b *testing.B) {
			compare(b, clitest.JSON[[]report](b, append(sweep(size), "--local", "4", "--route", "network")...))
		})
	}
}

func compare(b *testing.B, lines []report) {
	turns := map[string][]float64{}
	for _, line := range lines {
		name := line.Codec
		if strings.HasPrefix(name, "auto") {
			name = "auto"
		}
		turns[name] = append(turns[name], line.Seconds)
	}
	medians := map[string]float64{}
	for name, times := range turns {
		slices.Sort(times)
		medians[name] = times[len(times)/2]
	}
	auto := medians["auto"]
	b.ReportMetric(auto*1e9, "ns/op")
	b.ReportMetric(auto/medians["none"], "auto/float32")
	b.ReportMetric(auto/medians["bf16"], "auto/bf16")
	delete(medians, "auto")
	b.ReportMetric(auto/slices.Min(slices.Collect(maps.Values(medians))), "auto/fastest")
}
