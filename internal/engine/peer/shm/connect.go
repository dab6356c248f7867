package shm

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
)

// Config holds a rank's arguments to Connect.
type Config struct {
	Rank   int
	Choice peer.Choice
	// Host is equal among the ranks of one host.
	Host string
	// OuterLag is the plan.Link.Lag of the link between hosts.
	OuterLag int
	// Threads, unless 0, limits the kernels' threads.
	Threads int
	// Share returns every rank's data, in rank order.
	Share func([]byte) ([][]byte, error)
	// Warn is told why this rank does not share memory with another of its host.
	Warn func(error)
}

// rankInfo is what a rank tells the others, in each of Connect's three rounds.
type rankInfo struct {
	Host string `json:",omitempty"`
	// Scope is equal among ranks that can open each other's files, and empty if the rank's route is Network.
	Scope string `json:"Realm,omitempty"`
	// Required is set if the rank must share memory with all ranks of its host.
	Required bool `json:"Insists,omitempty"`
	PID      int  `json:",omitempty"`
	// Cores is how many the process may use, and Threads how many its kernels may.
	Cores, Threads int `json:",omitempty"`
	// The first rank of a scope creates the file, under a unique name.
	FD   int    `json:",omitempty"`
	Name string `json:",omitempty"`

	Failure string `json:",omitempty"`
}

// Connect maps the memory that this rank shares with others. It returns nil if there
// are none. All ranks call it together.
func Connect(c Config) (_ *Link, err error) {
	own := rankInfo{Host: c.Host, PID: os.Getpid(), Required: c.Choice == peer.Always, Cores: runtime.GOMAXPROCS(0)}
	own.Threads = cmp.Or(c.Threads, own.Cores)
	if c.Choice != peer.Network {
		own.Scope = c.Host + " " + scope()
	}
	infos, err := c.exchange(own)
	if err != nil {
		return nil, err
	}
	var candidates []int // the ranks of this rank's scope, itself included
	scopes, needed := map[string]bool{}, false
	for rank, other := range infos {
		needed, scopes[other.Scope] = needed || other.Scope != "" && scopes[other.Scope], true
		if own.Scope != "" && other.Scope == own.Scope {
			candidates = append(candidates, rank)
		}
	}
	m := &mapping{}
	defer func() { m.close() }()
	outcomes := make([]rankInfo, len(infos))
	if needed {
		if outcomes, err = c.mapTogether(m, candidates, infos); err != nil {
			return nil, err
		}
	}
	var members, locks []int
	for lock, rank := range candidates {
		if infos[rank].PID == own.PID {
			lock = -1
		}
		if outcomes[rank].Failure == "" && outcomes[c.Rank].Failure == "" {
			members, locks = append(members, rank), append(locks, lock)
		}
	}
	if err := c.reportObstacles(infos, outcomes); err != nil || len(members) < 2 {
		return nil, err
	}
	whole := len(members) == len(infos)
	if whole {
		c.OuterLag = 0
	}
	threads := own.Threads
	for _, rank := range members {
		threads = min(threads, infos[rank].Threads, infos[rank].Cores/len(members))
	}
	l := newLink(m.file, m.memory, c.Rank, members, locks, geometry(len(members), c.OuterLag, threads))
	l.Whole, m = whole, &mapping{}
	return l, nil
}

// mapTogether has the first of the candidates make a file, and all map it. It returns what came of that on each rank.
func (c Config) mapTogether(m *mapping, candidates []int, infos []rankInfo) ([]rankInfo, error) {
	var offer, outcome rankInfo
	var failure error
	if len(candidates) > 1 && candidates[0] == c.Rank {
		offer.Name = "mxcomm-" + rand.Text()
		if m.file, failure = create(offer.Name, fileBytes(len(candidates))); failure == nil {
			offer.FD = int(m.file.Fd())
		} else {
			offer.Failure = failure.Error()
		}
	}
	offers, err := c.exchange(offer)
	if err != nil {
		return nil, err
	}
	if len(candidates) > 1 {
		if offer = offers[candidates[0]]; offer.Failure != "" {
			failure = errors.New(offer.Failure)
		} else if m.file == nil {
			m.file, failure = open(infos[candidates[0]].PID, offer.FD, offer.Name)
		}
		if failure == nil {
			m.memory, failure = mapShared(m.file, fileBytes(len(candidates)), slices.Index(candidates, c.Rank))
		}
	}
	if failure != nil {
		outcome.Failure = failure.Error()
	}
	return c.exchange(outcome)
}

// reportObstacles warns if a rank of this host is not a member. If that happens to any rank
// that requires shared memory, all ranks get an error.
func (c Config) reportObstacles(infos, outcomes []rankInfo) error {
	hosts := map[string][]int{}
	for rank, info := range infos {
		hosts[info.Host] = append(hosts[info.Host], rank)
	}
	obstacle := func(rank int) error {
		for _, other := range hosts[infos[rank].Host] {
			why := cmp.Or(outcomes[rank].Failure, outcomes[other].Failure)
			if infos[other].Scope == "" {
				why = "its route is " + string(peer.Network)
			} else if infos[other].Scope != infos[rank].Scope {
				why = "it runs as another user, or in another container"
			}
			if other != rank && why != "" {
				return fmt.Errorf("rank %d cannot share memory with rank %d of its host: %s", rank, other, why)
			}
		}
		return nil
	}
	for rank, info := range infos {
		if info.Required {
			if err := obstacle(rank); err != nil {
				return err
			}
		}
	}
	if err := obstacle(c.Rank); err != nil && c.Choice != peer.Network {
		c.Warn(err)
	}
	return nil
}

func (c Config) exchange(own rankInfo) ([]rankInfo, error) {
	data, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	all, err := c.Share(data)
	if err != nil {
		return nil, err
	}
	infos := make([]rankInfo, len(all))
	for rank, data := range all {
		if err := json.Unmarshal(data, &infos[rank]); err != nil {
			return nil, fmt.Errorf("what rank %d says of its shared memory: %w", rank, err)
		}
	}
	return infos, nil
}

// mapping is a file and its memory, until a Link takes them over.
type mapping struct {
	file   *os.File
	memory []byte
}

func (m *mapping) close() {
	if m.memory != nil {
		_ = unmap(m.memory) // which fails only for memory that is not mapped
	}
	if m.file != nil {
		m.file.Close()
	}
}
