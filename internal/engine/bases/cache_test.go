package bases

import (
	"errors"
	"math/rand/v2"
	"testing"
	"testing/fstest"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

const tileBytes = 2 * delta.TileValues

// rig is rank 0 of a broadcast. Its one peer polls as it does, unless peer says otherwise.
type rig struct {
	*testing.T
	*Cache
	peer  func(own int) int
	polls int
	full  bool // Allocations fail.
}

func newRig(t *testing.T, limit int) *rig {
	return &rig{T: t, Cache: NewCache(NewBudget(limit)), peer: func(own int) int { return own }}
}

// send returns how many tiles of a tensor have a base. Its values follow from the seed.
func (r *rig) send(key, seed uint64, tiles int) int {
	values := make([]byte, 256)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(values)
	lease, err := r.Lend(Call{
		Plan:  &plan.Plan{Shards: uint64(tiles), Changes: &plan.Shards{Values: tiles * delta.TileValues, Senders: 1, Held: 1, Sends: true}},
		DType: format.BFloat16, Key: key, Values: values,
		Allocate: func(int) (Block, error) {
			if r.full {
				return Block{}, errors.New("cannot pin")
			}
			return Block{Address: 256, Free: func() {}}, nil
		},
		Poll: func(own int) ([]int, error) {
			r.polls++
			return []int{own, r.peer(own)}, nil
		},
	})
	if err != nil {
		r.Fatal(err)
	}
	return lease.Kept / delta.TileValues
}

// step gathers layers as FSDP does, forward and back, and returns the tiles that had a base.
func (r *rig) step(first, layers uint64) (kept int) {
	for i := range 2 * layers {
		kept += r.send(first+min(i, 2*layers-1-i), 0, 4)
	}
	return kept
}

func (r *rig) want(what string, got, want int) {
	r.Helper()
	if got != want {
		r.Fatalf("%s: %d, expected %d", what, got, want)
	}
}

func TestASmallCacheHelpsInProportionAndSeldomPolls(t *testing.T) {
	r := newRig(t, 30*tileBytes)
	for range 64 {
		r.want("tiles with a base", r.step(1, 20), 2*30)
	}
	r.polls = 0
	for range 32 {
		r.step(1, 20)
	}
	r.want("polls, one for each of the layers that lack a whole base", r.polls, 13)
}

func TestDeadBasesMakeRoomAndGoInTime(t *testing.T) {
	r := newRig(t, 40*tileBytes)
	for range 3 {
		r.step(1, 10)
	}
	for range 8 {
		r.step(100, 10)
	}
	r.want("tiles of a second model", r.step(100, 10), 80)
	for range leastPatience + sweepEvery {
		r.send(100, 0, 4)
	}
	r.want("bytes once all but one layer are dead", r.budget.used, 4*tileBytes)
	r.Close()
	r.want("bytes after Close", r.budget.used, 0)
}

func TestATensorThatComesSeldomIsLearnt(t *testing.T) {
	r := newRig(t, 1<<30)
	for round := range 3 {
		before := r.budget.used
		r.send(1, 0, 1)
		// Its first base dies of age. After that its gap is known.
		r.want("new bytes", r.budget.used-before, tileBytes*(1-round/2))
		for range 2 * leastPatience {
			r.send(2, 0, 2)
		}
	}
}

func TestTrafficThatNeverRepeatsIsNotKept(t *testing.T) {
	const tiles = 1024
	r := newRig(t, 1<<40)
	for seed := range uint64(leastPatience + 2*sweepEvery) {
		if r.send(0, seed, tiles); r.budget.used > mostOnTrust {
			t.Fatalf("%d bytes are kept on trust", r.budget.used)
		}
	}
	r.want("bytes", r.budget.used, 0)
	r.want("tiles at a tensor's first call", r.send(0, 9999, tiles), 0)
	r.want("tiles at its second", r.send(0, 9999, tiles), tiles)
	for seed := range uint64(remembered) {
		r.send(0, seed, 1+int(seed%512))
	}
	if len(r.entries) > remembered+sweepEvery {
		t.Fatalf("%d entries", len(r.entries))
	}
}

func TestAGroupTakesItsRanksLeast(t *testing.T) {
	r := newRig(t, 1<<30)
	r.peer = func(own int) int { return min(own, 3*delta.TileValues) }
	r.want("tiles", r.send(1, 0, 4), 3)
	r.want("bytes", r.budget.used, 3*tileBytes)

	// The peer has room, and then cannot pin it.
	r.polls, r.peer = 0, func(own int) int { return own * (r.polls % 2) }
	r.want("tiles", r.send(2, 0, 4), 0)
	r.peer, r.full = func(own int) int { return own }, true
	r.want("tiles", r.send(3, 0, 4), 0)
	r.want("bytes", r.budget.used, 3*tileBytes)
	r.full = false
	r.want("tiles at a later call", r.send(3, 0, 4), 4)
}

func TestAvailableMemoryIsTheLeastThatTheHostAndItsGroupsHaveLeft(t *testing.T) {
	for want, files := range map[int]map[string]string{
		8 << 20: {},
		7 << 20: {
			"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max": "10485760\n", "sys/fs/cgroup/job/memory.current": "4194304\n",
			"sys/fs/cgroup/job/memory.stat": "active_file 5\ninactive_file 1048576\n",
		},
		1 << 20: {
			"proc/self/cgroup":                           "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "3145728\n", "sys/fs/cgroup/memory/memory.usage_in_bytes": "2097152\n",
		},
		0: {"proc/self/cgroup": "0::/../x\n", "sys/fs/cgroup/memory.max": "100\n", "sys/fs/cgroup/memory.current": "200\n"},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal:  99999 kB\nMemAvailable:    8192 kB\n")}}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got, err := available(root); got != want || err != nil {
			t.Errorf("%v: %d bytes and %v, expected %d", files, got, err, want)
		}
	}
	if _, err := available(fstest.MapFS{}); err == nil {
		t.Error("a system that says nothing gave no error")
	}
}

func FuzzAvailable(f *testing.F) {
	f.Add("0::/job/step\n4:memory:/a", "100\n", "inactive_file 5\n")
	f.Fuzz(func(t *testing.T, groups, limit, stat string) {
		root := fstest.MapFS{
			"proc/meminfo": {Data: []byte("MemAvailable: 1 kB\n")}, "proc/self/cgroup": {Data: []byte(groups)},
			"sys/fs/cgroup/memory.max": {Data: []byte(limit)}, "sys/fs/cgroup/memory.stat": {Data: []byte(stat)},
		}
		if got, err := available(root); err != nil || got < 0 || got > 1024 {
			t.Fatal(got, err)
		}
	})
}
