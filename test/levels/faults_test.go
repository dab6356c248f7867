//go:build linux

package levels

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
)

// Some ranks get no value straight from the victim, and wait for a healthy rank
// that waits for it.
func TestEveryRankNamesTheOneAtFault(t *testing.T) {
	domains := []int{0, 1, 0, 1, 0, 1, 0, 1}
	for _, c := range []struct {
		signal  syscall.Signal
		victim  int
		after   time.Duration
		timeout string // a killed rank must be named long before it
		kind    transport.Kind
		route   string
	}{
		{syscall.SIGKILL, 0, 30 * time.Millisecond, "1h", transport.Lost, "peer"},
		{syscall.SIGKILL, 3, 170 * time.Millisecond, "1h", transport.Lost, "network"},
		{syscall.SIGSTOP, 0, 110 * time.Millisecond, "4s", transport.Timeout, "network"},
		{syscall.SIGSTOP, 5, 60 * time.Millisecond, "4s", transport.Timeout, "peer"},
	} {
		t.Run(fmt.Sprintf("rank %d %v", c.victim, c.signal), func(t *testing.T) {
			t.Parallel()
			port := porttest.Free(t)
			var job []*ranks.Process
			for rank, domain := range domains {
				job = append(job, ranks.Start(t, "endless",
					ranks.Env(rank, len(domains), port, fmt.Sprint("MXCOMM_DOMAIN=rack", domain), "MXCOMM_TIMEOUT="+c.timeout, "MXCOMM_ROUTE="+c.route)...))
			}
			for _, p := range job {
				var got []int
				if p.Read("running", &got); !slices.Equal(got, domains) {
					t.Fatalf("the domains are %v, want %v", got, domains)
				}
			}
			time.Sleep(c.after)
			injected := time.Now()
			job[c.victim].Signal(c.signal)
			for rank, p := range job {
				if rank == c.victim {
					continue
				}
				e := p.Next("end")
				t.Logf("rank %d after %v: %s", rank, e.At.Sub(injected).Round(time.Millisecond), e.Text)
				if e.Failure == nil || e.Failure.Rank != c.victim || e.Failure.Kind != c.kind {
					t.Errorf("rank %d does not name the fault: %q", rank, e.Text)
				}
			}
		})
	}
}
