//go:build linux

package faults

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

var (
	count     = flag.Int("faults", 10, "how many seeded faults to inject")
	firstSeed = flag.Int("seed", 0, "the seed of the first")
)

// timeout ends the faults that only a deadline can show.
const timeout = 4 * time.Second

// network keeps ranks out of shared memory. Those behind a proxy never use it.
const network = "MXCOMM_ROUTE=network"

var faults = []struct {
	name   string
	inject func(*trial)
}{
	{"kill", func(tr *trial) { tr.kill() }},
	{"kill_with_heir", func(tr *trial) { tr.kill(fmt.Sprint("HEIR=", tr.victim)) }},
	{"stop", func(tr *trial) { tr.stop() }},
	{"corrupt", (*trial).corrupt},
	{"partition_link", func(tr *trial) { tr.cutLink((*proxy).partition) }},
	{"reset_link", func(tr *trial) { tr.cutLink((*proxy).reset) }},
	{"partition_rank", (*trial).isolate},
	{"tcp_kill", func(tr *trial) { tr.kill(network) }},
	{"tcp_kill_heir", func(tr *trial) { tr.kill(fmt.Sprint("HEIR=", tr.victim), network) }},
	{"tcp_stop", func(tr *trial) { tr.stop(network) }},
}

// TestSeededFaults logs, with -v, how long each kind of fault took to be named.
func TestSeededFaults(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	delays := map[string][]time.Duration{}
	seeds := make(chan int)
	var wg sync.WaitGroup
	for range 3 {
		wg.Go(func() {
			for seed := range seeds {
				fault := faults[seed%len(faults)]
				t.Run(fmt.Sprintf("%d_%s", seed, fault.name), func(t *testing.T) {
					tr := newTrial(t, seed)
					fault.inject(tr)
					mu.Lock()
					defer mu.Unlock()
					delays[fault.name] = append(delays[fault.name], tr.slowest)
				})
			}
		})
	}
	for i := range *count {
		seeds <- *firstSeed + i
	}
	close(seeds)
	wg.Wait()
	for _, name := range slices.Sorted(maps.Keys(delays)) {
		d := delays[name]
		slices.Sort(d)
		t.Logf("%-15s %3d jobs, named by every rank in %v (median), %v (worst)", name, len(d), d[len(d)/2].Round(time.Millisecond), d[len(d)-1].Round(time.Millisecond))
	}
}

// trial is a job of 2 to 5 ranks. A faulty link lies between victim and other.
type trial struct {
	*testing.T
	rng                 *rand.Rand
	size, victim, other int
	env                 []string
	job                 []*ranks.Process
	proxies             map[[2]int]*proxy

	injected time.Time
	slowest  time.Duration
}

func newTrial(t *testing.T, seed int) *trial {
	rng := rand.New(rand.NewPCG(uint64(seed), 8))
	tr := &trial{T: t, rng: rng, size: 2 + rng.IntN(4), env: []string{fmt.Sprint("SEED=", seed), fmt.Sprint("MXCOMM_TIMEOUT=", timeout)}}
	tr.victim = rng.IntN(tr.size)
	tr.other = (tr.victim + 1 + rng.IntN(tr.size-1)) % tr.size
	if rng.IntN(2) == 0 {
		tr.env = append(tr.env, "MXCOMM_SECRET=faults")
	}
	t.Logf("%d ranks, victim %d, other %d, %v", tr.size, tr.victim, tr.other, tr.env)
	return tr
}

// start returns at a random moment of the running job. The victim's links to
// the ranks that through selects pass through proxies.
func (tr *trial) start(through func(peer int) bool, env ...string) {
	program := "endless"
	if through != nil {
		program = "proxied"
	}
	tr.job = ranks.Job(tr, program, tr.size, porttest.Free(tr), append(tr.env, env...)...)
	tr.proxies = map[[2]int]*proxy{}
	for r, p := range tr.job {
		if through == nil {
			break
		}
		var peers []grpcnet.Peer
		p.Read("roster", &peers)
		for lower := range r {
			if r == tr.victim && through(lower) || lower == tr.victim && through(r) {
				proxy := newProxy(tr.T, peers[lower].Addr)
				tr.proxies[[2]int{lower, r}], peers[lower].Addr = proxy, proxy.listener.Addr().String()
			}
		}
		p.Tell(peers)
	}
	for _, p := range tr.job {
		p.Next("running")
	}
	time.Sleep(time.Duration(tr.rng.Int64N(int64(200 * time.Millisecond))))
	tr.injected = time.Now()
}

func (tr *trial) startLink() *proxy {
	tr.start(func(peer int) bool { return peer == tr.other })
	return tr.proxies[[2]int{min(tr.victim, tr.other), max(tr.victim, tr.other)}]
}

// judge checks one rank's error, and that the rank then ends.
func (tr *trial) judge(rank int, e ranks.Event, right func(*transport.Error) bool) {
	tr.Helper()
	tr.Logf("rank %d after %v: %s", rank, e.At.Sub(tr.injected).Round(time.Millisecond), e.Text)
	if e.Name != "failed" || e.Failure == nil || !right(e.Failure) || e.Failure.Host == "" || e.Failure.LastCall.Seq == 0 {
		tr.Errorf("rank %d does not name the fault: %s", rank, e.Text)
	}
	tr.slowest = max(tr.slowest, e.At.Sub(tr.injected))
	ranks.Succeeds(tr.job[rank])
}

func (tr *trial) judgeAll(except int, right func(*transport.Error) bool) {
	tr.Helper()
	for r, p := range tr.job {
		if r != except {
			tr.judge(r, p.Next("failed"), right)
		}
	}
}

func (tr *trial) victimIs(kind transport.Kind) func(*transport.Error) bool {
	return func(e *transport.Error) bool { return e.Kind == kind && e.Rank == tr.victim }
}

// namesLink wants both ends. Two ranks have no witness, so cannot tell a link
// from its other end.
func (tr *trial) namesLink(e *transport.Error) bool {
	ends := e.Rank == tr.victim && e.Reporter == tr.other || e.Rank == tr.other && e.Reporter == tr.victim
	return ends && (tr.size == 2 || e.Kind == transport.Unreachable || e.Kind == transport.Corrupt)
}

// kill has a timeout so long that waiting for it would count as a hang.
func (tr *trial) kill(env ...string) {
	tr.start(nil, append(env, "MXCOMM_TIMEOUT=1h")...)
	tr.job[tr.victim].Signal(syscall.SIGKILL)
	tr.judgeAll(tr.victim, tr.victimIs(transport.Lost))
}

func (tr *trial) stop(env ...string) {
	tr.start(nil, env...)
	tr.job[tr.victim].Signal(syscall.SIGSTOP)
	tr.judgeAll(tr.victim, tr.victimIs(transport.Timeout))
	// Once it runs again, it learns the same.
	slowest := tr.slowest
	tr.job[tr.victim].Signal(syscall.SIGCONT)
	tr.judge(tr.victim, tr.job[tr.victim].Next("failed"), tr.victimIs(transport.Timeout))
	tr.slowest = slowest
}

func (tr *trial) cutLink(cut func(*proxy)) {
	cut(tr.startLink())
	tr.judgeAll(-1, tr.namesLink)
}

func (tr *trial) isolate() {
	tr.start(func(int) bool { return true })
	for _, p := range tr.proxies {
		p.partition()
	}
	tr.judgeAll(tr.victim, func(e *transport.Error) bool { return e.Rank == tr.victim })
	tr.judge(tr.victim, tr.job[tr.victim].Next("failed"), func(e *transport.Error) bool {
		return e.Reporter == tr.victim && (tr.size == 2 || e.Kind == transport.Unreachable)
	})
}

func (tr *trial) corrupt() {
	p := tr.startLink()
	// HTTP/2 ignores some bits of its headers. The job then goes on, with every
	// result checked, and gets another flip.
	for range 5 {
		// Half of the flips hit the TLS, HTTP/2 or gRPC header that starts a write.
		span := []int{14, 20000}[tr.rng.IntN(2)]
		f := flip{upstream: tr.rng.IntN(2) == 0, offset: tr.rng.IntN(span), mask: byte(1 + tr.rng.IntN(255))}
		tr.Logf("flipping %+v", f)
		tr.injected = time.Now()
		p.corrupt(f)
		if e, ok := tr.job[0].Within(3 * timeout); ok {
			tr.judge(0, e, tr.namesLink)
			tr.judgeAll(0, tr.namesLink)
			return
		}
	}
	tr.Fatal("five damaged bytes went unnoticed")
}
