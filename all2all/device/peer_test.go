package device_test

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/peer/gpupeer"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/transport"
)

var peerCalls = flag.Int("peer-calls", 2000, "back-to-back calls through peer memory on a GPU")

// peerJob is processes that run one of peerScenarios through peer memory.
type peerJob struct {
	Scenario, Platform string
	Ranks              int
	// Shared puts all ranks on GPU 0, where Spin makes them wait as if it did not.
	Shared, Spin bool
	// Hosts puts each rank on its own, as in an NVLink clique.
	Hosts bool
	// Domains has each rank's label.
	Domains string
	// Round is the bytes of one, and N the scenario's size.
	Round, N int
	// Setting of the stand-in is 1 - its default on rank 1, and NewGroup must then say Why.
	Setting, Why string
	Signal       syscall.Signal
	Port         int
}

func (j peerJob) run(t *testing.T, name string) {
	t.Run(name, func(t *testing.T) {
		if os.Getenv("MXCOMM_CUDA_LIBRARY") != "" { // On a GPU, jobs would wait for each other's turns.
			t.Parallel()
		}
		j.Port = must(launch.FreePort())
		processes(t, "TestPeerProcess", j.Ranks, j.Signal, func(rank int) []string {
			env := []string{"PEER_JOB=" + string(must(json.Marshal(j))), "CUDA_DEVICE_MAX_CONNECTIONS=1"}
			if j.Domains != "" {
				env = append(env, "MXCOMM_DOMAIN="+j.Domains[rank:rank+1], fmt.Sprint("NCCL_HOSTID=test-", rank))
			}
			return env
		})
	})
}

func TestPeerOnStandIn(t *testing.T) {
	nccltest.Use(t)
	for name, j := range map[string]peerJob{
		"one rank":       {Scenario: "equal", Ranks: 1},
		"IPC":            {Scenario: "equal", Ranks: 3, Round: 16 << 10, N: 7001},
		"HIP":            {Scenario: "equal", Ranks: 2, Round: 16 << 10, Platform: "hip"},
		"two levels":     {Scenario: "equal", Ranks: 4, Round: 16 << 10, N: 7001, Domains: "abab"},
		"uneven levels":  {Scenario: "levels", Ranks: 3, Round: 4 << 10, N: 3001, Domains: "aab"},
		"fabric":         {Scenario: "codecs", Ranks: 2, Round: 4 << 10, N: 3000, Hosts: true},
		"back to back":   {Scenario: "stress", Ranks: 3, Round: 4 << 10, N: 150},
		"one GPU":        {Scenario: "stress", Ranks: 3, Round: 4 << 10, N: 150, Shared: true},
		"graph":          {Scenario: "graph", Ranks: 3, Round: 4 << 10, N: 20},
		"graph, one GPU": {Scenario: "graph", Ranks: 2, Round: 4 << 10, N: 20, Shared: true},
		"two groups":     {Scenario: "groups", Ranks: 3, Round: 4 << 10, N: 30},
		"late close":     {Scenario: "late close", Ranks: 2, Round: 4 << 10},

		"other call":      {Scenario: "other call", Ranks: 3},
		"other split":     {Scenario: "other split", Ranks: 3, Shared: true},
		"killed":          {Scenario: "fault", Ranks: 3, Round: 1 << 10, N: 1000, Signal: syscall.SIGKILL},
		"stopped":         {Scenario: "fault", Ranks: 3, Round: 1 << 10, N: 1000, Signal: syscall.SIGSTOP, Shared: true},
		"killed, 2 x 2":   {Scenario: "fault", Ranks: 4, Round: 2 << 10, N: 1000, Signal: syscall.SIGKILL, Domains: "aabb"},
		"absent in graph": {Scenario: "absent", Ranks: 3, N: 3000},

		"no link": {Ranks: 2, Setting: "unmappable", Why: "cannot work on rank 1: its GPU-30313233-3435-3637-3839-616263646531 cannot map the memory of rank 0"},
		"no IMEX": {Ranks: 2, Setting: "imex", Hosts: true, Why: "a running nvidia-imex"},
		"astray":  {Ranks: 2, Setting: "unshared", Why: "the self-test failed: timeout: rank 1: it did not write its data to the GPU of rank 0"},
	} {
		j.run(t, name)
	}
}

func TestPeerOnHardware(t *testing.T) {
	open(t, "cuda")
	for name, j := range map[string]peerJob{
		"equal, 2":        {Scenario: "equal", Ranks: 2, N: 20_000_003},
		"equal, 3":        {Scenario: "equal", Ranks: 3, Round: 256 << 10, N: 300_001},
		"codecs, 4":       {Scenario: "codecs", Ranks: 4, Round: 256 << 10, N: 300_001},
		"two levels":      {Scenario: "equal", Ranks: 4, Round: 256 << 10, N: 300_001, Domains: "aabb"},
		"back to back, 2": {Scenario: "stress", Ranks: 2, Round: 16 << 10, N: *peerCalls},
		"back to back, 4": {Scenario: "stress", Ranks: 4, Round: 16 << 10, N: *peerCalls / 20},
		"spinning":        {Scenario: "stress", Ranks: 2, Round: 16 << 10, N: 300, Spin: true},
		"graph":           {Scenario: "graph", Ranks: 3, Round: 8 << 10, N: 1000},
		"graph, spinning": {Scenario: "graph", Ranks: 2, Round: 8 << 10, N: 50, Spin: true},
		"two groups":      {Scenario: "groups", Ranks: 3, Round: 16 << 10, N: 500},
		"late close":      {Scenario: "late close", Ranks: 2},

		"other call":       {Scenario: "other call", Ranks: 3},
		"other split":      {Scenario: "other split", Ranks: 3},
		"killed":           {Scenario: "fault", Ranks: 3, Round: 1 << 20, N: 3_000_000, Signal: syscall.SIGKILL},
		"stopped":          {Scenario: "fault", Ranks: 3, Round: 1 << 20, N: 3_000_000, Signal: syscall.SIGSTOP},
		"killed, spinning": {Scenario: "fault", Ranks: 3, Round: 1 << 20, N: 3_000_000, Signal: syscall.SIGKILL, Spin: true},
		"absent in graph":  {Scenario: "absent", Ranks: 3, N: 3_000_000},
	} {
		j.Shared = true
		j.run(t, name)
	}
}

func TestPeerProcess(t *testing.T) {
	var j peerJob
	if json.Unmarshal([]byte(os.Getenv("PEER_JOB")), &j) != nil {
		t.Skip("runs only as a child of the other tests of peer memory")
	}
	own, tuning := must(strconv.Atoi(os.Getenv("RANK"))), &gpupeer.Tuning
	tuning.RoundBytes, tuning.Spin = cmp.Or(j.Round, tuning.RoundBytes), j.Spin
	if j.Hosts {
		tuning.Host = fmt.Sprint(own)
	}
	index := own
	if j.Shared {
		index = 0
	}
	d := must(gpu.Open(cmp.Or(j.Platform, "cuda"), index))
	g := must(mxcomm.Join(t.Context(), mxcomm.Config{Timeout: time.Minute}))
	if j.Setting != "" {
		tuning.SelfTest, tuning.UnmapTimeout = time.Second, time.Minute
		if setting := drivertest.Setting(t, j.Setting); own == 1 {
			setting.Store(1 - setting.Load())
		}
		live := drivertest.Setting(t, "allocations")
		before := live.Load()
		if _, err := device.NewGroup(t.Context(), g, d, device.Peer); err == nil || !strings.Contains(err.Error(), j.Why) || live.Load() != before {
			t.Errorf("got %v and %d more allocations, want %q", err, live.Load()-before, j.Why)
		}
	} else {
		peerScenarios[j.Scenario](newRank(t, g, d, device.Peer), j)
	}
	check(g.Close())
	check(d.Close())
}

func TestPeerRefusesRanksOfOneProcess(t *testing.T) {
	drivertest.Use(t)
	d := open(t, "cuda")
	for _, err := range grouptest.Run(transport.InProcess(2), all2all.Config{}, func(g *all2all.Group) error {
		_, err := device.NewGroup(t.Context(), g, d, device.Peer)
		return err
	}) {
		if err == nil || !strings.Contains(err.Error(), "rank 1 is in the same process") {
			t.Errorf("got %v", err)
		}
	}
}
