//go:build linux

package join

import (
	"fmt"
	"net"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
)

// A process with a wrong setting is told so, and the job goes on without it,
// whether it comes while the job is joining or running.
func TestIntruders(t *testing.T) {
	t.Parallel()
	const size = 3
	common := []string{"MXCOMM_SECRET=right", "MXCOMM_JOB=ours"}
	port := porttest.Free(t)
	start := func(rank int, env ...string) *ranks.Process {
		return ranks.Start(t, "held", append(ranks.Env(rank, size, port, common...), env...)...)
	}
	intrude := func() {
		waiting := map[*ranks.Process][]string{
			start(2, "WORLD_SIZE=4"):        {"world size 3", "world size 4"},
			start(2, "MXCOMM_SECRET=wrong"): {"wrong secret"},
			start(2, "MXCOMM_SECRET="):      {"wrong secret", "rank 2 has none"},
			start(2, "MXCOMM_JOB=theirs"):   {"another job", `"ours"`, `"theirs"`},
		}
		for p, words := range waiting {
			p.Fails(words...)
		}
		start(0).Fails(fmt.Sprintf("port %d is taken", port), "duplicate rank 0")
	}
	job := []*ranks.Process{start(0), start(1)}
	intrude()
	job = append(job, start(2))
	running(job...)
	duplicate := start(1)
	intrude()
	duplicate.Fails("duplicate rank", "rank 1 is held by process")
	finish(job...)
}

func TestDuplicateRankIsBlamedForTheMissingOne(t *testing.T) {
	t.Parallel()
	port := porttest.Free(t)
	twins := []*ranks.Process{ranks.Start(t, "once", ranks.Env(1, 3, port)...), ranks.Start(t, "once", ranks.Env(1, 3, port)...)}
	ranks.Start(t, "once", ranks.Env(0, 3, port, "MXCOMM_JOIN_TIMEOUT=4s")...).Fails("rank 2 did not join", "duplicate rank")
	for _, p := range twins {
		p.Fails("duplicate rank")
	}
}

func TestMissingRanksAreNamed(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name    string
		present []int
		first   int
		text    string
	}{
		{"peers", []int{2, 0}, 1, "rank 1, rank 3 did not join"},
		{"seed", []int{1, 2, 3}, 0, "rank 0 did not join"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			port := porttest.Free(t)
			var job []*ranks.Process
			for _, r := range c.present {
				job = append(job, ranks.Start(t, "once", ranks.Env(r, 4, port, "MXCOMM_TIMEOUT=3s")...))
			}
			for _, p := range job {
				if e := p.Fails(c.text).Failure; e == nil || e.Kind != transport.Timeout || e.Rank != c.first {
					t.Errorf("got %v", e)
				}
			}
		})
	}
}

func TestPortTakenByAnotherProgram(t *testing.T) {
	t.Parallel()
	other, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	port := other.Addr().(*net.TCPAddr).Port
	job := ranks.Job(t, "once", 2, port, "MXCOMM_TIMEOUT=2s")
	job[0].Fails(fmt.Sprintf("port %d is taken", port), "MASTER_PORT")
	job[1].Fails("rank 0 did not join", "taken by another program")
}
