package auto_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/discover"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/topology"
	"github.com/mxcomm/mxcomm/transport"
)

// run gives each rank a resolver, which setup may change.
func run(links []transport.Transport, setup func(rank int, r *auto.Resolver), f func(*all2all.Group) error) []error {
	return grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
		r := new(auto.Resolver)
		setup(g.Rank(), r)
		discover.Attach((*exchange.Group)(g), r)
		return f(g)
	})
}

func succeed(t *testing.T, errs []error) {
	t.Helper()
	for rank, err := range errs {
		if err != nil {
			t.Fatalf("rank %d: %v", rank, err)
		}
	}
}

func planFile(path string) func(int, *auto.Resolver) {
	return func(rank int, r *auto.Resolver) {
		if r.PlanFile = path; rank > 0 { // other hosts do not share rank 0's disk
			r.PlanFile = "/nowhere/plan.json"
		}
	}
}

// exchangeRows checks that rows from each rank arrive as the codec want(from, to) leaves them.
func exchangeRows(g *all2all.Group, name string, rows, width int, want func(from, to int) string) error {
	n := rows * width
	dst := grouptest.Poison(g.Size() * n)
	if err := g.AllToAll(context.Background(), dst, grouptest.Gaussian(g.Rank(), len(dst)), all2all.Splits{Width: width}, all2all.WithCodec(name)); err != nil {
		return err
	}
	for from := range g.Size() {
		var expected []float32
		for row := range slices.Chunk(grouptest.Gaussian(from, len(dst))[g.Rank()*n:][:n], width) {
			expected = append(expected, grouptest.RoundTrip(want(from, g.Rank()), row)...)
		}
		if !slices.Equal(dst[from*n:][:n], expected) {
			return fmt.Errorf("%s, %d x %d: the values from rank %d are not those of %s", name, rows, width, from, want(from, g.Rank()))
		}
	}
	return nil
}

func between(near, far string) func(from, to int) string {
	return func(from, to int) string {
		switch {
		case from == to:
			return "none"
		case from/2 == to/2:
			return near
		}
		return far
	}
}

// twoHosts saves a job of three ranks with a plan that no measurement would give.
func twoHosts(t *testing.T, hostName string) string {
	codecs, err := survey.Codecs()
	if err != nil {
		t.Fatal(err)
	}
	for i := range codecs {
		codecs[i].Encode, codecs[i].Decode = 1e10, 1e10
	}
	data, err := json.Marshal(&topology.Job{
		Hosts: []topology.Host{{Name: hostName}, {}}, Ranks: []topology.Rank{{}, {}, {Host: 1}}, Codecs: codecs,
		Links: []topology.Link{
			{Class: topology.SameHost, Bandwidth: 1e7, Pairs: [][2]string{{"0", "1"}}},
			{Class: topology.OverNetwork, Bandwidth: 1e6, Pairs: [][2]string{{"0-1", "2"}}},
		},
		Plans: []topology.Plan{{MaxError: 0.12, Choices: []topology.Choice{
			{Link: 0, Codec: "bf16"}, {Link: 1, Codec: "int8:32"}, {Link: 1, MinValues: 1000, Codec: "mx4:32"},
		}}},
	})
	path := filepath.Join(t.TempDir(), "plan.json")
	if err == nil {
		err = os.WriteFile(path, data, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAPinnedPlanIsFollowed(t *testing.T) {
	path := twoHosts(t, strings.Repeat("x", 2<<20)) // more than one Share can carry
	before, _ := os.ReadFile(path)
	succeed(t, run(transport.InProcess(3), planFile(path), func(g *all2all.Group) error {
		for _, c := range []struct {
			name        string
			rows, width int
			near, far   string
		}{
			{"auto", 16, 64, "bf16", "mx4:32"},
			{"auto", 15, 64, "bf16", "int8:32"},
			{"auto", 100, 40, "bf16", "mx4:8"}, // fewer bytes than groups of 32, filled
			{"auto", 1000, 1, "bf16", "bf16"},
			{" Auto:1% ", 64, 128, "int8:128", "int8:128"}, // planned from the file's speeds
			{"auto:0", 16, 64, "none", "none"},
		} {
			if err := exchangeRows(g, c.name, c.rows, c.width, between(c.near, c.far)); err != nil {
				return err
			}
		}
		// Every rank must hold the same gathered values, its own included.
		dst := make([]float32, 3*1024)
		if err := g.AllGather(t.Context(), dst, grouptest.Gaussian(0, 1024), all2all.WithCodec("auto")); err != nil {
			return err
		}
		if !slices.Equal(dst, slices.Repeat(grouptest.RoundTrip("mx4:32", grouptest.Gaussian(0, 1024)), 3)) {
			return fmt.Errorf("all-gather did not use the slowest link's codec throughout")
		}
		return nil
	}))
	if after, _ := os.ReadFile(path); !slices.Equal(before, after) {
		t.Error("the pinned file was changed")
	}
}

// A slowLink takes a microsecond to send a byte.
type slowLink struct{ transport.Transport }

func (s slowLink) Send(ctx context.Context, peer int, msg *transport.Message) error {
	time.Sleep(time.Duration(len(msg.Data)) * time.Microsecond)
	return s.Transport.Send(ctx, peer, msg)
}

func TestAMeasuredPlanIsSavedAndRepeated(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plan.json")
	t.Setenv("MXCOMM_AUTO_PLAN", path)
	t.Setenv("MXCOMM_AUTO_MAX_ERROR", "0.002")
	slow := transport.InProcess(2)
	for i := range slow {
		slow[i] = slowLink{slow[i]}
	}
	for _, links := range [][]transport.Transport{slow, transport.InProcess(2)} {
		succeed(t, run(links, func(int, *auto.Resolver) {}, func(g *all2all.Group) error {
			if err := exchangeRows(g, "auto", 256, 256, between("bf16", "")); err != nil {
				return err
			}
			if s := g.Stats(); s.Calls != 1 || s.RawBytes != 4<<16 {
				return fmt.Errorf("measuring was counted: %+v", s)
			}
			return exchangeRows(g, "auto:0", 1, 8, between("none", ""))
		}))
		job, err := topology.Load(path)
		if err != nil {
			t.Fatal(err)
		}
		// No load on the machine can make the link look fast.
		if l := job.Links[0]; !l.Measured || l.Bandwidth > 2.1e6 || len(job.Plans) != 2 || job.Plans[0].MaxError != 0.002 {
			t.Errorf("%+v, %+v", job.Links, job.Plans)
		}
	}
}

func TestEveryRankLearnsOfABadSetting(t *testing.T) {
	pinned, broken := twoHosts(t, "a"), filepath.Join(t.TempDir(), "broken.json")
	if err := os.WriteFile(broken, []byte("{"), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		name, want string
		ranks      int
		setup      func(int, *auto.Resolver)
	}{
		{"auto", "a plan for 3 ranks, and the group has 2", 2, planFile(pinned)},
		{"auto", "broken.json: the JSON is cut short", 2, planFile(broken)},
		{"auto", "cannot write /nowhere/plan.json", 2, planFile("/nowhere/plan.json")},
		{"auto:lots", `"lots" is not a fraction`, 2, planFile("")},
		{"auto:", "is not a fraction", 2, planFile("")},
		{"automatic", `codec "automatic"`, 2, planFile("")},
		{"fp8:3", "fp8:3", 2, planFile("")},
		{"auto", "it must be from 0 to 1", 3, func(_ int, r *auto.Resolver) { r.PlanFile, r.MaxError = pinned, 3 }},
		{"auto", "auto:0.5", 3, func(rank int, r *auto.Resolver) { r.PlanFile, r.MaxError = pinned, float64(rank%2)/2 }},
	} {
		for rank, err := range run(transport.InProcess(c.ranks), c.setup, func(g *all2all.Group) error {
			return exchangeRows(g, c.name, 1, 8, between("none", "none"))
		}) {
			if err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("rank %d: got %v, want %q", rank, err, c.want)
			}
		}
	}
}

func TestFP8FollowsTheDevices(t *testing.T) {
	gfx := drivertest.Setting(t, "gfx")
	t.Setenv("MXCOMM_NVML_LIBRARY", "libnone.so")
	t.Setenv("MXCOMM_ROCM_SMI_LIBRARY", "libnone.so")
	t.Setenv("MXCOMM_CUDA_LIBRARY", "libnone.so")
	for target, want := range map[int64]string{942: "e4m3fnuz:16", 950: "e4m3fn:16"} {
		gfx.Store(target)
		succeed(t, run(transport.InProcess(2), planFile(""), func(g *all2all.Group) error {
			return exchangeRows(g, "fp8:16", 4, 64, func(int, int) string { return want })
		}))
	}
}
