//go:build linux

// Package scale tests large groups and long runs.
package scale

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
)

var (
	processes = flag.Int("processes", 12, "ranks in the test of many processes")
	inProcess = flag.Int("ranks", 128, "ranks in the test of one process")
	exchanges = flag.Int("exchanges", 5000, "exchanges in the test for leaks")
)

func TestMain(m *testing.M) {
	ranks.Main(m, map[string]func() error{"wide": wide, "long": long, "flood": flood, "speed": speed})
}

// usage is what a process holds.
type usage struct {
	Goroutines, Descriptors int
	Heap, PeakResident      int64 // bytes
}

func measure() usage {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	fds, err := os.ReadDir("/proc/self/fd")
	status, statusErr := os.ReadFile("/proc/self/status")
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	var peak int64
	_, scanErr := fmt.Sscan(line, &peak)
	if err := errors.Join(err, statusErr, scanErr); err != nil {
		panic(err)
	}
	return usage{runtime.NumGoroutine(), len(fds), int64(m.HeapAlloc), peak << 10}
}

func mib(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

func wide() error {
	ctx, start := context.Background(), time.Now()
	g, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer g.Close()
	ranks.Report("joined", time.Since(start))
	for step, values := range []int{1, 1000, 20_000} {
		if err := ranks.Exchange(ctx, g, step, values); err != nil {
			return err
		}
	}
	ranks.Report("usage", measure())
	return g.Barrier(ctx)
}

func onBothRoutes(t *testing.T, test func(t *testing.T, setting string)) {
	for _, route := range []string{"peer", "network"} {
		t.Run(route, func(t *testing.T) { test(t, "MXCOMM_ROUTE="+route) })
	}
}

func TestManyProcesses(t *testing.T) { onBothRoutes(t, manyProcesses) }

func manyProcesses(t *testing.T, route string) {
	job := ranks.Job(t, "wide", *processes, porttest.Free(t), "MXCOMM_SECRET=wide", route)
	var worst usage
	var slowest time.Duration
	for _, p := range job {
		var took time.Duration
		var u usage
		p.Read("joined", &took)
		p.Read("usage", &u)
		slowest = max(slowest, took)
		worst = usage{max(worst.Goroutines, u.Goroutines), max(worst.Descriptors, u.Descriptors), max(worst.Heap, u.Heap), max(worst.PeakResident, u.PeakResident)}
	}
	ranks.Succeeds(job...)
	t.Logf("%d processes joined in %v; the largest rank has %d goroutines, %d descriptors, an idle heap of %s and a peak of %s resident",
		len(job), slowest.Round(time.Millisecond), worst.Goroutines, worst.Descriptors, mib(worst.Heap), mib(worst.PeakResident))
	if limit := int64(4<<20 + len(job)*256<<10); worst.Heap > limit {
		t.Errorf("an idle rank holds %s, over %s", mib(worst.Heap), mib(limit))
	}
}

func TestManyRanksInOneProcess(t *testing.T) {
	start := time.Now()
	grouptest.Must(t, *inProcess, func(g *all2all.Group) error {
		for step, values := range []int{3, 64} {
			if err := ranks.Exchange(t.Context(), g, step, values); err != nil {
				return err
			}
		}
		return nil
	})
	t.Logf("%d ranks made two checked exchanges in %v, with a peak of %s resident", *inProcess, time.Since(start).Round(time.Millisecond), mib(measure().PeakResident))
}

// settled measures once goroutines that are ending have had time to.
func settled(goroutines int) usage {
	for i := 0; runtime.NumGoroutine() > goroutines && i < 300; i++ {
		time.Sleep(50 * time.Millisecond)
	}
	return measure()
}

const warmup, progressEvery = 500, 2000

func long() error {
	ctx := context.Background()
	count, err := strconv.Atoi(os.Getenv("EXCHANGES"))
	if err != nil {
		return err
	}
	before := measure()
	g, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer g.Close()
	var warm usage
	for step := range warmup + count {
		if step == warmup {
			warm = measure()
		}
		if step%progressEvery == 0 {
			ranks.Report("progress", nil)
		}
		if err := ranks.Exchange(ctx, g, step, 1+step%300); err != nil {
			return err
		}
	}
	late := settled(warm.Goroutines)
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	if err := g.Close(); err != nil {
		return err
	}
	ranks.Report("usage", []usage{before, warm, late, settled(before.Goroutines)})
	return nil
}

func TestNothingLeaks(t *testing.T) { onBothRoutes(t, nothingLeaks) }

func nothingLeaks(t *testing.T, route string) {
	job := ranks.Job(t, "long", 3, porttest.Free(t), "MXCOMM_SECRET=long", fmt.Sprint("EXCHANGES=", *exchanges), route)
	for step := 0; step < warmup+*exchanges; step += progressEvery {
		for _, p := range job {
			p.Next("progress")
		}
	}
	for r, p := range job {
		var u []usage
		p.Read("usage", &u)
		before, warm, late, after := u[0], u[1], u[2], u[3]
		t.Logf("rank %d: before Join %+v, warm %+v, after %d exchanges %+v, after Close %+v", r, before, warm, *exchanges, late, after)
		// Gossip may have a stream open at either moment, and gRPC its write buffers.
		if late.Goroutines > warm.Goroutines || late.Descriptors > warm.Descriptors+2 || late.Heap > warm.Heap+512<<10 {
			t.Errorf("rank %d grew from %+v to %+v", r, warm, late)
		}
		if after.Goroutines > before.Goroutines || after.Descriptors > before.Descriptors {
			t.Errorf("rank %d had %+v before Join and %+v after Close", r, before, after)
		}
	}
	ranks.Succeeds(job...)
}

// flood has every other rank send 256 MiB to rank 0, which takes none of it
// until it is told to.
func flood() error {
	const messages, size = 1024, 256<<10 - transport.Spare
	ctx := context.Background()
	g, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer g.Close()
	link, idle := (*exchange.Group)(g).Link(), measure()
	sent := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < messages && g.Rank() > 0 && err == nil; i++ {
			msg := transport.NewMessage(size)
			msg.Data[0] = byte(i)
			err = link.Send(ctx, 0, msg)
		}
		sent <- err
	}()
	time.Sleep(2 * time.Second)
	ranks.Report("growth", measure().Heap-idle.Heap)
	ranks.Await(nil)
	for i := 0; i < messages*(g.Size()-1) && g.Rank() == 0; i++ {
		msg, err := link.Recv(ctx, 1+i%(g.Size()-1))
		if err != nil {
			return err
		}
		if len(msg.Data) != size || msg.Data[0] != byte(i/(g.Size()-1)) {
			return fmt.Errorf("message %d is out of order", i)
		}
		msg.Release()
	}
	return <-sent
}

func TestSlowReceiverMakesNobodyGrow(t *testing.T) {
	job := ranks.Job(t, "flood", 3, porttest.Free(t))
	growth := make([]int64, len(job))
	for r, p := range job {
		p.Read("growth", &growth[r])
	}
	for _, p := range job {
		p.Tell(nil)
	}
	ranks.Succeeds(job...)
	t.Logf("with 256 MiB to come from each of two senders, the receiver grew by %s and a sender by %s", mib(growth[0]), mib(slices.Max(growth[1:])))
	if growth[0] > 10<<20 || slices.Max(growth[1:]) > 6<<20 {
		t.Errorf("heaps grew by %v bytes; each link's window is 4 MiB", growth)
	}
}
