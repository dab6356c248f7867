//go:build linux

package peer

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

// holding is what a rank has after an exchange that fills every cell.
type holding struct {
	Route string
	// The rest describes its shared memory, if any.
	Mode         os.FileMode
	Links, Bytes int64
}

// held reports its holding, and ends when told to.
func held() error {
	g, err := mxcomm.Join(context.Background(), mxcomm.Config{JoinTimeout: ranks.Hang})
	if err != nil {
		return err
	}
	defer g.Close()
	if err := ranks.Exchange(context.Background(), g, 0, 8<<20/g.Size()); err != nil {
		return err
	}
	h := holding{Route: g.Stats().Route}
	files, _ := filepath.Glob("/proc/self/fd/*")
	for _, file := range files {
		var stat syscall.Stat_t
		if target, _ := os.Readlink(file); strings.HasPrefix(target, "/memfd:mxcomm") && syscall.Stat(file, &stat) == nil {
			h.Mode, h.Links, h.Bytes = os.FileMode(stat.Mode).Perm(), int64(stat.Nlink), 512*stat.Blocks //nolint:unconvert // its type differs on arm64
		}
	}
	ranks.Report("holding", h)
	ranks.Await(nil)
	return nil
}

func holdings(job []*ranks.Process) []holding {
	all := make([]holding, len(job))
	for rank, p := range job {
		p.Read("holding", &all[rank])
	}
	return all
}

// contained runs a shell command in namespaces of its own, and then a rank.
func contained(t *testing.T, setup string, namespaces ...string) *exec.Cmd {
	command := func(program string) *exec.Cmd {
		return exec.Command("unshare", append(namespaces, "--map-root-user", "--mount", "sh", "-c", setup+` && exec "$0"`, program)...)
	}
	if out, err := command("true").CombinedOutput(); err != nil && os.Getenv("MXCOMM_TEST_STRICT") == "" {
		t.Skipf("no namespaces here: %v: %s", err, out)
	}
	return command(ranks.Self(t))
}

// The memory is in no file system, so nothing can be left of it, and none can be too small.
func TestMemoryIsPrivateNamelessAndCapped(t *testing.T) {
	for _, h := range holdings(ranks.Job(t, "held", 4, porttest.Free(t))) {
		if h.Route != "shared memory" || h.Mode != 0o600 || h.Links != 0 || h.Bytes < 1<<20 || h.Bytes > 4*(24<<20+128<<10) {
			t.Errorf("%+v", h)
		}
	}
}

func TestATinyDevShmIsEnough(t *testing.T) {
	// The ranks must be in one user namespace, so one shell starts both.
	cmd := contained(t, `mount -t tmpfs -o size=4k tmpfs /dev/shm && exec 3<&0 && { RANK=1 "$0" <&3 >/dev/null & }`)
	p := ranks.StartCommand(t, cmd, "held", ranks.Env(0, 2, porttest.Free(t), "MXCOMM_ROUTE=peer")...)
	if h := holdings([]*ranks.Process{p})[0]; h.Route != "shared memory" {
		t.Errorf("%+v", h)
	}
}

func TestARankInAContainerKeepsTheNetwork(t *testing.T) {
	start := func(route string) []*ranks.Process {
		port, setting := porttest.Free(t), "MXCOMM_ROUTE="+route
		return []*ranks.Process{
			ranks.Start(t, "held", ranks.Env(0, 3, port, setting)...),
			ranks.StartCommand(t, contained(t, "true", "--pid", "--kill-child", "--mount-proc"), "held", ranks.Env(1, 3, port, setting)...),
			ranks.Start(t, "held", ranks.Env(2, 3, port, setting)...),
		}
	}
	if h := holdings(start("auto")); h[0].Route != "shared memory and network" || h[1] != (holding{Route: "network"}) {
		t.Errorf("%+v", h)
	}
	for _, p := range start("peer") {
		p.Fails("cannot share memory", "another container")
	}
}

func TestLabHostsShareOnlyAmongThemselves(t *testing.T) {
	hosts := labtest.New(t, lab.Config{Hosts: 2})
	var job []*ranks.Process
	for rank, host := range []int{0, 1, 0} {
		env := ranks.Env(rank, 3, 29500, "MASTER_ADDR="+hosts.Addr(0), "MXCOMM_SECRET=lab", "MXCOMM_ROUTE=peer")
		job = append(job, ranks.StartCommand(t, hosts.Command(t.Context(), host, ranks.Self(t)), "held", env...))
	}
	h := holdings(job)
	if got := fmt.Sprintf("%s, %s", h[0].Route, h[1].Route); got != "shared memory and network, network" {
		t.Error(got)
	}
}

func TestAnUnknownRouteIsRefused(t *testing.T) {
	ranks.Job(t, "held", 1, 0, "MXCOMM_ROUTE=shm")[0].Fails(`"shm"`, "auto, network or peer")
}
