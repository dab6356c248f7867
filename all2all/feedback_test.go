package all2all_test

import (
	"bytes"
	"errors"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

// step all-reduces src with feedback, and returns the mean.
func step(t testing.TB, g *all2all.Group, f *all2all.Feedback, key string, src []float32) []float32 {
	dst := make([]float32, len(src))
	if err := g.AllReduce(t.Context(), dst, src, all2all.WithMean(), all2all.WithFeedback(f, key)); err != nil {
		t.Error(err)
	}
	return dst
}

func TestFeedbackCutsCumulativeError(t *testing.T) {
	const size, n, steps = 3, 4099, 100
	all := inputs(size, n)
	exact := grouptest.Scaled(grouptest.Sum("none", all), steps/float32(size))
	grouptest.Must(t, size, func(g *all2all.Group) error {
		var f all2all.Feedback
		total, plain := make([]float32, n), make([]float32, n)
		for i := range steps {
			// The loss scale moves, and remainders must follow it.
			scale := float32(int(1) << (i % 3 * 5))
			if err := f.SetLossScale(scale); err != nil {
				return err
			}
			for j, v := range step(t, g, &f, "weight", grouptest.Scaled(all[g.Rank()], scale)) {
				total[j] += v / scale
			}
		}
		err := g.AllReduce(t.Context(), plain, all[g.Rank()], all2all.WithMean())
		with, without := relativeError(total, exact), relativeError(grouptest.Scaled(plain, steps), exact)
		if !(with*20 <= without) {
			t.Errorf("cumulative error %.5f with feedback, %.5f without", with, without)
		} else if g.Rank() == 0 {
			t.Logf("cumulative error %.5f with feedback, %.5f without", with, without)
		}
		return err
	})
}

func TestInfinitySpoilsOneStepOnly(t *testing.T) {
	isNaN := func(v float32) bool { return math.IsNaN(float64(v)) }
	grouptest.Must(t, 3, func(g *all2all.Group) error {
		var f all2all.Feedback
		for i := range 3 {
			src := grouptest.Gaussian(i*3+g.Rank(), 100)
			if i == 1 && g.Rank() == 2 {
				src[5] = float32(math.Inf(1))
			}
			if got := slices.ContainsFunc(step(t, g, &f, "w", src), isNaN); got != (i == 1) {
				t.Errorf("rank %d, step %d: NaN is %v", g.Rank(), i, got)
			}
		}
		return nil
	})
}

func TestCheckpointResumesExactly(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		straight, resumed := new(all2all.Feedback), new(all2all.Feedback)
		for i := range 6 {
			if i == 3 {
				data, err := resumed.MarshalBinary()
				if err != nil {
					return err
				}
				resumed = new(all2all.Feedback)
				if err := resumed.UnmarshalBinary(data); err != nil {
					return err
				}
			}
			for k, key := range []string{"a", "../b\xff"} {
				src := grouptest.Gaussian(i*4+k*2+g.Rank(), 50)
				grouptest.Equal(t, key, step(t, g, resumed, key, src), step(t, g, straight, key, src))
			}
		}
		return nil
	})
}

func version1(t testing.TB) []byte {
	data, err := os.ReadFile("testdata/feedback-v1.zip")
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// The file holds the remainder {0.25, -0.5, 0} of "w", kept at loss scale 2
// and saved at loss scale 8.
func TestVersion1CheckpointOpens(t *testing.T) {
	var f all2all.Feedback
	if err := f.UnmarshalBinary(version1(t)); err != nil {
		t.Fatal(err)
	}
	grouptest.Must(t, 1, func(g *all2all.Group) error {
		grouptest.Equal(t, "w", step(t, g, &f, "w", make([]float32, 3)), []float32{1, -2, 0})
		return nil
	})
}

func TestWrongCheckpointsAreRefused(t *testing.T) {
	data := version1(t)
	var f all2all.Feedback
	if err := f.UnmarshalBinary(data); err != nil {
		t.Fatal(err)
	}
	damaged := bytes.Replace(data, []byte{0, 0, 0x80, 0x3E}, []byte{0, 0, 0x80, 0x3F}, 1)
	for word, bad := range map[string][]byte{"not a whole checkpoint": data[:len(data)-9], "checksum": damaged} {
		if err := f.UnmarshalBinary(bad); err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got %v, want %q", err, word)
		}
	}
	for size, word := range map[int]string{1: `"w" has 3 values, and this call needs 4`, 2: "belongs to rank 0 of 1"} {
		errs := grouptest.Run(transport.InProcess(size), all2all.Config{}, func(g *all2all.Group) error {
			return g.AllReduce(t.Context(), make([]float32, 4), make([]float32, 4), all2all.WithFeedback(&f, "w"))
		})
		expect(t, errs, transport.Aborted, word)
	}
}

func FuzzCheckpoint(f *testing.F) {
	f.Add(version1(f))
	f.Fuzz(func(t *testing.T, data []byte) {
		var state, again all2all.Feedback
		if state.UnmarshalBinary(data) != nil {
			return
		}
		saved, err := state.MarshalBinary()
		if err != nil || again.UnmarshalBinary(saved) != nil {
			t.Fatalf("a state that loaded does not save and load again: %v", err)
		}
	})
}

func TestResetForgetsASkippedStep(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		var kept, fresh all2all.Feedback
		step := func(f *all2all.Feedback, scale float32) ([]float32, error) {
			values := grouptest.Scaled(grouptest.Gaussian(g.Rank(), 256), scale)
			return values, g.AllReduce(t.Context(), values, values, all2all.WithFeedback(f, "w"))
		}
		_, spikeErr := step(&kept, 1000)
		resetErr := kept.Reset()
		got, gotErr := step(&kept, 1)
		want, wantErr := step(&fresh, 1)
		grouptest.Equal(t, "the next step", got, want)
		return errors.Join(spikeErr, resetErr, gotErr, wantErr)
	})
}
