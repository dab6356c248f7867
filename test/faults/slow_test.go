//go:build linux

package faults

import (
	"flag"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
)

var busy = flag.Duration("busy", 3*time.Second, "how long a rank stays busy between calls")

// tell has each rank exchange that many values, or end at zero.
func tell(values int, job ...*ranks.Process) {
	for _, p := range job {
		p.Tell(values)
	}
}

func idle(job ...*ranks.Process) {
	for _, p := range job {
		p.Next("idle")
	}
}

// onBothRoutes runs a test on a job that has made one call: in shared memory, and over TCP.
func onBothRoutes(t *testing.T, size int, timeout time.Duration, test func(*testing.T, []*ranks.Process)) {
	t.Parallel()
	for _, route := range []string{"peer", "network"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			job := ranks.Job(t, "directed", size, porttest.Free(t), fmt.Sprint("MXCOMM_TIMEOUT=", timeout), "MXCOMM_SECRET=slow", "MXCOMM_ROUTE="+route)
			idle(job...)
			tell(100, job...)
			idle(job...)
			test(t, job)
		})
	}
}

func TestPausedRankFailsNobody(t *testing.T) {
	onBothRoutes(t, 3, time.Minute, func(t *testing.T, job []*ranks.Process) {
		job[1].Signal(syscall.SIGSTOP)
		tell(6<<20, job...) // more than the links hold
		time.Sleep(5 * time.Second)
		job[1].Signal(syscall.SIGCONT)
		idle(job...)
		tell(0, job...)
		ranks.Succeeds(job...)
	})
}

func TestBusyRankFailsNobody(t *testing.T) {
	onBothRoutes(t, 3, *busy+time.Minute, func(t *testing.T, job []*ranks.Process) {
		tell(1<<20, job[1:]...)
		time.Sleep(*busy)
		tell(1<<20, job[0])
		idle(job...)
		tell(0, job...)
		ranks.Succeeds(job...)
	})
}

func TestIdleGroupOutlivesItsTimeout(t *testing.T) {
	onBothRoutes(t, 2, timeout, func(t *testing.T, job []*ranks.Process) {
		time.Sleep(timeout + 2*time.Second)
		tell(100, job...)
		idle(job...)
		tell(0, job...)
		ranks.Succeeds(job...)
	})
}

func TestLateRankIsNamedWithItsLastCall(t *testing.T) {
	onBothRoutes(t, 4, timeout, func(t *testing.T, job []*ranks.Process) {
		tell(1<<20, job[0], job[1], job[3])
		for _, r := range []int{0, 1, 3} {
			e := job[r].Fails("rank 2", "alive", "last call: #1, all-to-all").Failure
			if e == nil || e.Kind != transport.Timeout || e.Rank != 2 {
				t.Errorf("rank %d got %v", r, e)
			}
		}
		tell(1<<20, job[2])
		job[2].Fails("timeout: rank 2")
	})
}

func TestRankThatLeavesEarlyIsNamed(t *testing.T) {
	onBothRoutes(t, 3, time.Hour, func(t *testing.T, job []*ranks.Process) {
		tell(0, job[1])
		ranks.Succeeds(job[1])
		tell(100, job[0], job[2])
		job[0].Fails("closed: rank 1")
		job[2].Fails("closed: rank 1")
	})
}

// A rank pauses with its last messages unread, and the others close and exit.
func TestPausedRankOutlivesItsPeers(t *testing.T) {
	onBothRoutes(t, 3, time.Minute, func(t *testing.T, job []*ranks.Process) {
		tell(200_000, job[1])
		time.Sleep(2 * time.Second) // to send its part
		job[1].Signal(syscall.SIGSTOP)
		for _, values := range []int{200_000, 0} {
			tell(values, job[0], job[2])
		}
		time.Sleep(5 * time.Second)
		job[1].Signal(syscall.SIGCONT)
		idle(job...)
		tell(0, job[1])
		ranks.Succeeds(job...)
	})
}

// Its peer's notice is stuck behind unread data, and lost when the peer exits.
func TestRankThatWakesAloneNamesItself(t *testing.T) {
	onBothRoutes(t, 2, timeout, func(t *testing.T, job []*ranks.Process) {
		job[1].Signal(syscall.SIGSTOP)
		tell(8<<20, job...)
		job[0].Fails("timeout: rank 1")
		time.Sleep(time.Second) // for its exit
		job[1].Signal(syscall.SIGCONT)
		job[1].Fails("timeout: rank 1")
	})
}

func TestCloseNeedsNoPeer(t *testing.T) {
	onBothRoutes(t, 2, time.Hour, func(t *testing.T, job []*ranks.Process) {
		job[1].Signal(syscall.SIGSTOP)
		tell(0, job[0])
		ranks.Succeeds(job[0])
	})
}

func TestPulledCableNamesTheHost(t *testing.T) {
	t.Parallel()
	hosts := labtest.New(t, lab.Config{Hosts: 3})
	var job []*ranks.Process
	for r := range 3 {
		env := ranks.Env(r, 3, 29500, "MASTER_ADDR="+hosts.Addr(0), "MXCOMM_SECRET=cable", fmt.Sprint("MXCOMM_TIMEOUT=", timeout))
		job = append(job, ranks.StartCommand(t, hosts.Command(t.Context(), r, ranks.Self(t)), "endless", env...))
	}
	for _, p := range job {
		p.Next("running")
	}
	if out, err := hosts.Command(t.Context(), 1, "ip", "link", "set", lab.Interface, "down").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for r, p := range job {
		want := "rank 1 on " + hosts.Addr(1)
		if r == 1 {
			want = "rank 1's own network"
		}
		if e := p.Next("failed"); !strings.Contains(e.Text, want) {
			t.Errorf("rank %d got %q, want %q in it", r, e.Text, want)
		}
	}
	ranks.Succeeds(job...)
}
