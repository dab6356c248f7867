package device_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/peer/gpupeer"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

// peerScenarios are what each rank of a peerJob does.
var peerScenarios = map[string]func(*rank, peerJob){
	"equal":      func(r *rank, j peerJob) { r.everything(j.N) },
	"levels":     func(r *rank, j peerJob) { r.flat(j.N); r.flat(j.N, all2all.WithCodec("int8:row")) },
	"codecs":     (*rank).codecs,
	"stress":     func(r *rank, j peerJob) { stress(j.N, newTape(r)) },
	"graph":      (*rank).graph,
	"groups":     (*rank).groups,
	"late close": (*rank).lateClose,
	"fault":      (*rank).fault,
	"absent":     (*rank).absent,
	"other call": func(r *rank, _ peerJob) {
		r.mismatch("its call differs", func(dst, src gpu.Tensor) error {
			return r.group.AllReduce(r.t.Context(), r.stream, dst, src, all2all.WithCodec([]string{"e4m3fn:8", "e5m2:8"}[r.host.Rank()/2]))
		})
	},
	"other split": func(r *rank, _ peerJob) {
		splits := all2all.Splits{Send: []int{32, 32, 32}, Recv: []int{32, 32, 32}}
		if r.host.Rank() == 1 {
			splits.Send = []int{64, 32, 0}
		}
		r.mismatch("split", func(dst, src gpu.Tensor) error { return r.group.AllToAll(r.t.Context(), r.stream, dst, src, splits) })
	},
}

func (r *rank) context() *driver.Context { return (*gpucodec.Device)(r.d).Context() }

func (r *rank) download(t gpu.Tensor) []float32 {
	values := make([]float32, t.Len)
	check(r.d.Download(r.stream, raw.Bytes(values), gpu.Buffer{Ptr: t.Ptr, Len: 4 * t.Len}))
	check(r.d.Synchronize(r.stream))
	return values
}

func part(t gpu.Tensor, start, length int) gpu.Tensor {
	return gpu.Tensor{Ptr: t.Ptr + uintptr(4*start), Len: length}
}

func (r *rank) codecs(j peerJob) {
	rng := rand.New(rand.NewPCG(7, 7))
	for module := range gpukernel.ModuleCount {
		for _, codec := range module.Samples() {
			if !strings.Contains(codec, "stochastic") { // whose draws differ from call to call
				r.flat(j.N, all2all.WithCodec(codec))
				r.pooled(grouptest.Layout(rng, j.Ranks, false), all2all.WithCodec(codec))
			}
		}
	}
}

// A tape makes exact calls, each on another stretch of a rank's values, and keeps
// their results apart. So calls need no wait between them, and a stale byte shows.
type tape struct {
	*rank
	rng          *rand.Rand // alike on all ranks
	values       [][]float32
	source, kept gpu.Tensor
	want         []float32
}

const tapeValues, longestCall = 1 << 16, 2500

func newTape(r *rank) *tape {
	t := &tape{rank: r, rng: rand.New(rand.NewPCG(1, 2))}
	for rank := range r.host.Size() {
		t.values = append(t.values, grouptest.Gaussian(rank, tapeValues))
	}
	t.source, _ = r.upload(t.values[r.host.Rank()])
	t.kept, _ = r.upload(make([]float32, 1<<20))
	return t
}

// next returns the place for a result that must be want.
func (t *tape) next(want []float32) gpu.Tensor {
	if len(t.want)+len(want) > t.kept.Len {
		t.verify()
	}
	t.want = append(t.want, want...)
	return part(t.kept, len(t.want)-len(want), len(want))
}

func (t *tape) verify() {
	check(t.group.Wait(t.t.Context()))
	grouptest.Equal(t.t, "results", t.download(part(t.kept, 0, len(t.want))), t.want)
	t.want = t.want[:0]
}

func (t *tape) stretches(start, n int) (parts [][]float32) {
	for _, values := range t.values {
		parts = append(parts, values[start:][:n])
	}
	return parts
}

var exactly = all2all.WithCodec("none")

func (t *tape) call() {
	ctx, own := t.t.Context(), t.host.Rank()
	start, n := t.rng.IntN(tapeValues/2), t.rng.IntN(longestCall)>>t.rng.IntN(8)
	switch t.rng.IntN(3) {
	case 0:
		check(t.group.AllReduce(ctx, t.stream, t.next(grouptest.Sum("none", t.stretches(start, n))), part(t.source, start, n), exactly))
	case 1:
		check(t.group.AllGather(ctx, t.stream, t.next(slices.Concat(t.stretches(start, n)...)), part(t.source, start, n), exactly))
	default:
		var splits all2all.Splits
		var want []float32
		var src gpu.Tensor
		for from, values := range t.values {
			sent := 0
			for to := range t.values {
				count := t.rng.IntN(n+1) * min(t.rng.IntN(4), 1)
				if from == own {
					splits.Send, src = append(splits.Send, count), part(t.source, start, sent+count)
				}
				if to == own {
					splits.Recv, want = append(splits.Recv, count), append(want, values[start+sent:][:count]...)
				}
				sent += count
			}
		}
		check(t.group.AllToAll(ctx, t.stream, t.next(want), src, splits, exactly))
	}
}

// stress makes calls on the tapes in turn, and now and then dawdles.
func stress(calls int, tapes ...*tape) {
	for range calls {
		for _, t := range tapes {
			if rand.IntN(50) == 0 {
				time.Sleep(rand.N(2 * time.Millisecond))
			}
			t.call()
		}
	}
	for _, t := range tapes {
		t.verify()
	}
}

// groups has ranks 0 and 1 in a second group, whose calls are on another stream.
func (r *rank) groups(j peerJob) {
	tapes := []*tape{newTape(r)}
	if r.host.Rank() < 2 {
		pair := must(mxcomm.Join(r.t.Context(), mxcomm.Config{Rank: r.host.Rank(), WorldSize: 2, Seed: fmt.Sprint("127.0.0.1:", j.Port), Timeout: time.Minute}))
		defer func() { check(pair.Close()) }()
		tapes = append(tapes, newTape(newRank(r.t, pair, r.d, device.Peer)))
	}
	stress(j.N, tapes...)
}

// lateClose has rank 1 close a second group only after rank 0 has. Rank 0 must
// neither wait for that, nor free its window before.
func (r *rank) lateClose(j peerJob) {
	ctx := r.t.Context()
	allocations := func() int64 { return 0 } // Only the stand-in counts them.
	window := int64(0)
	if os.Getenv("MXCOMM_CUDA_LIBRARY") != "" {
		allocations, window = drivertest.Setting(r.t, "allocations").Load, 1
	}
	second := func() *rank {
		g := must(mxcomm.Join(ctx, mxcomm.Config{Rank: r.host.Rank(), WorldSize: 2, Seed: fmt.Sprint("127.0.0.1:", j.Port), Timeout: time.Minute}))
		other := newRank(r.t, g, r.d, device.Peer)
		other.flat(1000)
		return other
	}
	expect := func(when string, want int64) {
		if got := allocations(); got != want {
			r.t.Errorf("%s, rank %d has %d allocations, want %d", when, r.host.Rank(), got, want)
		}
	}
	before, other := allocations(), second()
	if r.host.Rank() == 0 {
		check(other.host.Close())
		expect("while its peer maps its window", before+window)
	}
	check(r.host.Barrier(ctx))
	if r.host.Rank() == 1 {
		check(other.host.Close())
		expect("after closing last", before)
	}
	check(r.host.Barrier(ctx))
	gpupeer.Tuning.UnmapTimeout = time.Minute
	check(second().host.Close())
	expect("after a later group", before)
}

// graph replays an all-reduce of several rounds on changing values, between other calls.
func (r *rank) graph(j peerJob) {
	const n = 5000
	t, c, s := newTape(r), r.context(), driver.Stream(r.stream)
	values, _ := r.upload(make([]float32, n))
	replay := must(drivertest.Capture(c, s, func() error { return r.group.AllReduce(r.t.Context(), r.stream, values, values, exactly) }))
	for i := range j.N {
		check(c.Copy(s, values.Ptr, part(t.source, 7*i, n).Ptr, 4*n))
		check(replay())
		check(c.Copy(s, t.next(grouptest.Sum("none", t.stretches(7*i, n))).Ptr, values.Ptr, 4*n))
		if i%3 == 0 {
			t.call()
		}
		if i == j.N/2 { // This outgrows the workspace that the graph has.
			long, _ := r.upload(make([]float32, 1<<18))
			check(r.group.AllReduce(r.t.Context(), r.stream, long, long, all2all.WithCodec("int8:row")))
		}
	}
	t.verify()
}

func (r *rank) allNaN(t gpu.Tensor) bool {
	return !slices.ContainsFunc(r.download(t), func(v float32) bool { return v == v })
}

func (r *rank) mismatch(text string, call func(dst, src gpu.Tensor) error) {
	src, _ := r.upload(grouptest.Gaussian(0, 96))
	dst, _ := r.upload(make([]float32, 96))
	enqueued := call(dst, src)
	err := r.group.Wait(r.t.Context())
	if failure, ok := errors.AsType[*transport.Error](err); !ok || failure.Kind != transport.Mismatch || !strings.Contains(failure.Detail, text) {
		r.t.Errorf("got %v, want %q", err, text)
	}
	if enqueued == nil && !r.allNaN(dst) {
		r.t.Error("the destination is not NaN")
	}
}

// shortDeadline leaves room for a busy machine, since only the fault may miss it.
const shortDeadline = 3 * time.Second

// named checks that rank 1 is blamed, and that the group stays failed.
func (r *rank) named(err error, values gpu.Tensor) {
	fmt.Println(err)
	if failure, ok := errors.AsType[*transport.Error](err); !ok || failure.Rank != 1 {
		r.t.Error("want rank 1 named")
	}
	if next := r.group.AllReduce(r.t.Context(), r.stream, values, values); next == nil {
		r.t.Error("the next call was taken")
	}
}

// fault keeps the stream full while rank 1 gets a signal. Each result must be right, or NaN.
func (r *rank) fault(j peerJob) {
	const burst = 8
	// Small whole numbers pass exactly through MX4, and so through any route.
	src, _ := r.upload(slices.Concat(slices.Repeat([]float32{1}, j.N), slices.Repeat([]float32{2}, j.N), slices.Repeat([]float32{4}, j.N)))
	dst, _ := r.upload(make([]float32, burst*j.N))
	for calls, end := 0, time.Now().Add(time.Minute); time.Now().Before(end); calls += burst {
		start, made := time.Now(), 0
		limit := shortDeadline
		if calls == 0 {
			limit = time.Minute
		}
		ctx, cancel := context.WithTimeout(r.t.Context(), limit)
		var err error
		for err == nil && made < burst {
			if err = r.group.AllReduce(ctx, r.stream, part(dst, made*j.N, j.N), part(src, (calls+made)%3*j.N, j.N)); err == nil {
				made++
			}
		}
		cancel()
		if err = r.group.Wait(r.t.Context()); err == nil {
			if calls == 0 {
				fmt.Println("looping")
			}
			continue
		}
		r.named(err, src)
		spoilt := 0
		for i, v := range r.download(part(dst, 0, made*j.N)) {
			if want := float32(j.Ranks << ((calls + i/j.N) % 3)); v != v {
				spoilt++
			} else if v != want {
				r.t.Fatalf("value %d of call %d is %v, want %v or NaN", i%j.N, i/j.N, v, want)
			}
		}
		fmt.Printf("%d of %d enqueued calls' values are NaN after %v\n", spoilt, made*j.N, time.Since(start))
		if time.Since(start) > 5*limit {
			r.t.Error("the stream came free long after the deadline")
		}
		return
	}
	r.t.Error("nothing failed")
}

// absent has rank 1, which lives, leave out a replay. Only the gates can notice.
func (r *rank) absent(j peerJob) {
	values, _ := r.upload(make([]float32, j.N))
	check(cmp.Or(r.group.AllReduce(r.t.Context(), r.stream, values, values), r.group.Wait(r.t.Context()), r.host.Barrier(r.t.Context())))
	ctx, cancel := context.WithTimeout(r.t.Context(), shortDeadline)
	defer cancel()
	replay := must(drivertest.Capture(r.context(), driver.Stream(r.stream), func() error { return r.group.AllReduce(ctx, r.stream, values, values) }))
	check(replay())
	if r.allNaN(values) {
		r.t.Error("the first replay failed")
	}
	for r.host.Rank() == 1 && r.host.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	for range 3 {
		check(replay())
	}
	if !r.allNaN(values) {
		r.t.Error("the replays did not write NaN")
	}
	r.named(r.group.Wait(r.t.Context()), values)
}
