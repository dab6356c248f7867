package device_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/internal/engine/ongpu"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

// inDomains runs f on a rank of the stand-in NCCL for each letter, which labels its domain.
// It returns what the communicators saw, by their size.
func inDomains(t *testing.T, labels string, f func(r *rank)) map[int]nccltest.Calls {
	nccltest.Use(t)
	defer func(old int) { ongpu.RoundBytes = old }(ongpu.RoundBytes)
	ongpu.RoundBytes = 16 << 10
	d, cfg := open(t, "cuda"), all2all.Config{Domain: func(rank int) string { return labels[rank : rank+1] }}
	check(errors.Join(grouptest.Run(transport.InProcess(len(labels)), cfg, func(g *all2all.Group) error {
		r := newRank(t, g, d, device.NCCL)
		f(r)
		return errors.Join(g.Close(), d.DestroyStream(r.stream))
	})...))
	return nccltest.CallsBySize(t)
}

func TestReductionsUseOnlyTheDomainAndTheRail(t *testing.T) {
	// The domains have two ranks, and the rails three.
	for _, labels := range []string{"aabbcc", "abccab"} {
		calls := inDomains(t, labels, func(r *rank) {
			for _, values := range []int{0, 100, 7_001} {
				r.reductions(values)
			}
			r.reductions(3_072, all2all.WithCodec("none"), all2all.WithMean())
		})
		if whole := calls[6]; whole["send"]+whole["recv"]+whole["gather"] != 0 {
			t.Errorf("%s: the whole group's communicator saw %v", labels, whole)
		}
		for size, seen := range calls {
			if seen["init"] != 6 || seen["destroy"] != 6 || size != 6 && (seen["send"] == 0 || seen["gather"] == 0) {
				t.Errorf("%s: the communicators of %d ranks saw %v", labels, size, seen)
			}
		}
		if len(calls) != 3 {
			t.Errorf("%s: got %v, want three sizes", labels, calls)
		}
	}
}

func TestUnequalDomainsHaveOneCommunicator(t *testing.T) {
	if calls := inDomains(t, "aab", func(r *rank) { r.flat(3_001) }); len(calls) != 1 || calls[3]["destroy"] != 3 {
		t.Errorf("got %v", calls)
	}
}

// An abort tells no peer, so each rank must abort its own communicators, without waiting for Close.
func TestOneRanksFailureAbortsAllCommunicators(t *testing.T) {
	calls := inDomains(t, "aabbcc", func(r *rank) {
		r.reductions(1000)
		check(r.host.Barrier(t.Context()))
		if r.host.Rank() == 4 {
			time.Sleep(100 * time.Millisecond) // so that the others have left the barrier
			_ = r.host.AllReduce(t.Context(), make([]float32, 1), nil)
		}
		aborts := func() (n int) {
			for _, seen := range nccltest.CallsBySize(t) {
				n += seen["abort"]
			}
			return n
		}
		for end := time.Now().Add(20 * time.Second); aborts() < 3*6; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(end) {
				t.Errorf("rank %d: only %d communicators were aborted before Close", r.host.Rank(), aborts())
				return
			}
		}
	})
	for size, seen := range calls {
		if seen["abort"] != 6 || seen["destroy"] != 0 {
			t.Errorf("the communicators of %d ranks saw %v", size, seen)
		}
	}
}

// Loading kernels may wait for running ones, so it must not follow a transfer that waits for a peer.
func TestKernelsAreLoadedBeforeTheFirstTransfer(t *testing.T) {
	modules := drivertest.Setting(t, "modules")
	reduce := func(ctx context.Context, r *rank) error {
		values, memory := r.upload(make([]float32, 4096))
		defer func() { check(r.d.Free(memory)) }()
		return r.group.AllReduce(ctx, r.stream, values, values, all2all.WithCodec("rot4"))
	}
	var ready sync.WaitGroup
	ready.Add(4)
	calls := inDomains(t, "aabb", func(r *rank) {
		ready.Done()
		if ready.Wait(); r.host.Rank() != 0 {
			for end := time.Now().Add(time.Minute); r.host.Err() == nil && time.Now().Before(end); {
				time.Sleep(time.Millisecond)
			}
			return
		}
		// The first round is not rotated, and no other rank comes to this call.
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := reduce(ctx, r); !strings.Contains(fmt.Sprint(err), "timeout") {
			t.Errorf("got %v, want a timeout", err)
		}
		loaded := modules.Load()
		alone := newRank(t, all2all.NewGroup(transport.InProcess(1)[0], all2all.Config{}), r.d, device.Staged)
		check(errors.Join(reduce(t.Context(), alone), alone.host.Close(), r.d.DestroyStream(alone.stream)))
		if late := modules.Load() - loaded; late != 0 {
			t.Errorf("%d modules were left to load after the ranks had agreed", late)
		}
	})
	if calls[2]["send"]+calls[4]["send"] != 0 {
		t.Errorf("a call that was never agreed sent bytes: %v", calls)
	}
}
