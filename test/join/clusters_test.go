//go:build linux

package join

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

func TestLaunchers(t *testing.T) {
	for name, variables := range map[string]string{
		"torchrun":  "RANK={r} LOCAL_RANK={r} WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none MASTER_ADDR=host.invalid MASTER_PORT={store}",
		"slurm":     "SLURM_PROCID={r} SLURM_NTASKS=3 SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=127.0.0.[1-3] MASTER_PORT={port}",
		"open_mpi":  "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 SLURM_PROCID=0 SLURM_NTASKS=1 MASTER_PORT={port}",
		"host_name": "RANK={r} WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={port}",
		"ipv6":      "RANK={r} WORLD_SIZE=3 MASTER_ADDR=::1 MASTER_PORT={port} MXCOMM_SECRET=six",
		"seed":      "RANK={r} WORLD_SIZE=3 MXCOMM_SEED=127.0.0.1:{port} MXCOMM_DATA_ADDR=lo",
	} {
		t.Run(name, func(t *testing.T) {
			if name == "ipv6" {
				l, err := net.Listen("tcp", "[::1]:0")
				if err != nil {
					t.Skip("this machine has no IPv6: ", err)
				}
				l.Close()
			}
			port := porttest.Free(t)
			var job []*ranks.Process
			for r := range 3 {
				fill := strings.NewReplacer("{r}", fmt.Sprint(r), "{port}", fmt.Sprint(port), "{store}", fmt.Sprint(port-1000))
				job = append(job, ranks.Start(t, "once", strings.Fields(fill.Replace(variables))...))
			}
			ranks.Succeeds(job...)
		})
	}
}

func TestRanksStartInAnyOrder(t *testing.T) {
	t.Parallel()
	for _, order := range [][]int{{2, 1, 0}, {1, 0, 2}, {0, 2, 1}} {
		port := porttest.Free(t)
		var job []*ranks.Process
		for _, r := range order {
			job = append(job, ranks.Start(t, "once", ranks.Env(r, 3, port)...))
			time.Sleep(200 * time.Millisecond)
		}
		ranks.Succeeds(job...)
	}
}

func TestTwoJobsOnOneHost(t *testing.T) {
	a := ranks.Job(t, "held", 3, porttest.Free(t), "TEAM=a")
	b := ranks.Job(t, "held", 3, porttest.Free(t), "TEAM=b")
	running(append(a, b...)...)
	finish(a...)
	finish(b...)
}

func TestGroupsFollowEachOtherAtOnePort(t *testing.T) {
	t.Parallel()
	ranks.Succeeds(ranks.Job(t, "again", 4, porttest.Free(t), "MXCOMM_SECRET=again")...)
}

func TestRankRestartedWhileOthersWait(t *testing.T) {
	t.Parallel()
	port := porttest.Free(t)
	seed := ranks.Start(t, "once", ranks.Env(0, 3, port)...)
	ranks.Start(t, "once", ranks.Env(1, 3, port, "MXCOMM_JOIN_TIMEOUT=2s")...).Fails("did not join")
	second := ranks.Start(t, "once", ranks.Env(1, 3, port)...)
	// The seed must notice the first one's absence before the roster is whole.
	time.Sleep(3 * time.Second)
	ranks.Succeeds(seed, second, ranks.Start(t, "once", ranks.Env(2, 3, port)...))
}

func on(t *testing.T, hosts *lab.Lab, host int, script string) {
	t.Helper()
	if out, err := hosts.Command(t.Context(), host, "sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
}

// Each host also has addresses that the other cannot reach, listed first.
func TestHostsWithSeveralInterfaces(t *testing.T) {
	t.Parallel()
	hosts := labtest.New(t, lab.Config{Hosts: 2})
	for h := range 2 {
		on(t, hosts, h, fmt.Sprintf("ip address add 10.1.%d.1/24 dev lo; ip link add a0 type veth peer a1; ip address add 10.2.0.1/24 dev a0; ip link set a0 up", h))
	}
	for _, protection := range []string{"MXCOMM_SECRET=hosts", "MXCOMM_INSECURE=1"} {
		var job []*ranks.Process
		for r := range 4 {
			env := ranks.Env(r, 4, 29500, "MASTER_ADDR="+hosts.Addr(0), protection)
			job = append(job, ranks.StartCommand(t, hosts.Command(t.Context(), r/2, ranks.Self(t)), "once", env...))
		}
		ranks.Succeeds(job...)
	}
	for r := range 2 {
		env := ranks.Env(r, 2, 29500, "MASTER_ADDR="+hosts.Addr(0))
		ranks.StartCommand(t, hosts.Command(t.Context(), r, ranks.Self(t)), "once", env...).Fails("needs a secret", "openssl rand", "--insecure")
	}
}

// Debian resolves a host's own name to 127.0.1.1, which no other host can use.
func TestSeedNameThatIsLoopbackAtHome(t *testing.T) {
	t.Parallel()
	hosts := labtest.New(t, lab.Config{Hosts: 2})
	var job []*ranks.Process
	for r := range 4 {
		table := filepath.Join(t.TempDir(), "hosts")
		if err := os.WriteFile(table, []byte([]string{"127.0.1.1", hosts.Addr(0)}[r%2]+" head\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		cmd := hosts.Command(t.Context(), r%2, "unshare", "--mount", "sh", "-ec", `mount --bind "$0" /etc/hosts; exec "$1"`, table, ranks.Self(t))
		job = append(job, ranks.StartCommand(t, cmd, "once", ranks.Env(r, 4, 29500, "MASTER_ADDR=head", "MXCOMM_SECRET=names", "GODEBUG=netdns=go")...))
	}
	ranks.Succeeds(job...)
}

// Ranks 1 and 2 both reach the seed, but not each other.
func TestEveryPairIsTested(t *testing.T) {
	t.Parallel()
	hosts := labtest.New(t, lab.Config{Hosts: 3})
	on(t, hosts, 2, "ip route add unreachable "+hosts.Addr(1))
	var job []*ranks.Process
	for r := range 3 {
		env := ranks.Env(r, 3, 29500, "MASTER_ADDR="+hosts.Addr(0), "MXCOMM_SECRET=pairs")
		job = append(job, ranks.StartCommand(t, hosts.Command(t.Context(), r, ranks.Self(t)), "once", env...))
	}
	for _, p := range job {
		p.Fails("could not join", "unreachable", "between ranks 2 and 1")
	}
}

func TestRecoverExample(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "recover")
	if out, err := exec.Command("go", "build", "-o", program, "../../examples/recover").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	port, logs := porttest.Free(t), t.TempDir()
	output := func(rank int) string {
		b, _ := os.ReadFile(filepath.Join(logs, fmt.Sprint(rank)))
		return string(b)
	}
	start := func(rank int) *exec.Cmd {
		log, err := os.OpenFile(filepath.Join(logs, fmt.Sprint(rank)), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
		if err != nil {
			t.Fatal(err)
		}
		defer log.Close()
		cmd := exec.CommandContext(t.Context(), program, "-steps", "200", "-pause", "20ms")
		cmd.Env, cmd.Stdout, cmd.Stderr = append(ranks.CleanEnv(), ranks.Env(rank, 3, port, "MXCOMM_TIMEOUT=1m")...), log, log
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		return cmd
	}
	job := []*exec.Cmd{start(0), start(1), start(2)}
	for round, victim := range []int{2, 0} {
		for deadline := time.Now().Add(ranks.Hang); strings.Count(output(1), "starts at") <= round; time.Sleep(20 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("no group %d: %s", round, output(1))
			}
		}
		time.Sleep(200 * time.Millisecond)
		if err := job[victim].Process.Kill(); err != nil || job[victim].Wait() == nil {
			t.Fatalf("rank %d was not killed: %v", victim, err)
		}
		job[victim] = start(victim)
	}
	for r, cmd := range job {
		if err := cmd.Wait(); err != nil || !strings.HasSuffix(output(r), "finished 200 steps with weight -100\n") {
			t.Errorf("rank %d: %v: %s", r, err, output(r))
		}
	}
	if got := output(1); !strings.Contains(got, "lost: rank 2") || !strings.Contains(got, "lost: rank 0") {
		t.Errorf("rank 1 did not name both: %s", got)
	}
}
