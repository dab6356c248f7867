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

// Config is what a rank brings to Connect.
type Config struct {
	Rank   int
	Choice peer.Choice
	// Host is equal among the ranks of one host.
	Host string
	// OuterLag is that of the link between hosts.
	OuterLag int
	// Threads, unless 0, limits those of the kernels.
	Threads int
	// Share returns every rank's data, in rank order.
	Share func([]byte) ([][]byte, error)
	// Warn is told why this rank does not share memory with another of its host.
	Warn func(error)
}

// card is what a rank tells the others, in each of Connect's three rounds.
type card struct {
	Host string `json:",omitempty"`
	// Realm is equal among ranks that can open each other's files, and empty if the rank will not.
	Realm string `json:",omitempty"`
	// Insists is set if it must share memory with all ranks of its host.
	Insists bool `json:",omitempty"`
	PID     int  `json:",omitempty"`
	// Cores are open to the process, and Threads to its kernels.
	Cores, Threads int `json:",omitempty"`
	// The first rank of a realm has the file, under a name that tells it from any other.
	FD   int    `json:",omitempty"`
	Name string `json:",omitempty"`

	Failure string `json:",omitempty"`
}

// Connect maps the memory that this rank shares with others. It returns nil if there
// are none. All ranks call it together.
func Connect(c Config) (_ *Link, err error) {
	own := card{Host: c.Host, PID: os.Getpid(), Insists: c.Choice == peer.Always, Cores: runtime.GOMAXPROCS(0)}
	own.Threads = cmp.Or(c.Threads, own.Cores)
	if c.Choice != peer.Network {
		own.Realm = c.Host + " " + realm()
	}
	cards, err := c.swap(own)
	if err != nil {
		return nil, err
	}
	var mates []int // this rank among them
	realms, needed := map[string]bool{}, false
	for rank, other := range cards {
		needed, realms[other.Realm] = needed || other.Realm != "" && realms[other.Realm], true
		if own.Realm != "" && other.Realm == own.Realm {
			mates = append(mates, rank)
		}
	}
	m := &mapping{}
	defer func() { m.close() }()
	outcomes := make([]card, len(cards))
	if needed {
		if outcomes, err = c.mapTogether(m, mates, cards); err != nil {
			return nil, err
		}
	}
	var members, locks []int
	for lock, rank := range mates {
		if cards[rank].PID == own.PID {
			lock = -1
		}
		if outcomes[rank].Failure == "" && outcomes[c.Rank].Failure == "" {
			members, locks = append(members, rank), append(locks, lock)
		}
	}
	if err := c.explain(cards, outcomes); err != nil || len(members) < 2 {
		return nil, err
	}
	whole := len(members) == len(cards)
	if whole {
		c.OuterLag = 0
	}
	threads := own.Threads
	for _, rank := range members {
		threads = min(threads, cards[rank].Threads, cards[rank].Cores/len(members))
	}
	l := newLink(m.file, m.memory, c.Rank, members, locks, geometry(len(members), c.OuterLag, threads))
	l.Whole, m = whole, &mapping{}
	return l, nil
}

// mapTogether has the first of the mates make a file, and all map it. It returns what came of that on each rank.
func (c Config) mapTogether(m *mapping, mates []int, cards []card) ([]card, error) {
	var offer, outcome card
	var failure error
	if len(mates) > 1 && mates[0] == c.Rank {
		offer.Name = "mxcomm-" + rand.Text()
		if m.file, failure = create(offer.Name, fileBytes(len(mates))); failure == nil {
			offer.FD = int(m.file.Fd())
		} else {
			offer.Failure = failure.Error()
		}
	}
	offers, err := c.swap(offer)
	if err != nil {
		return nil, err
	}
	if len(mates) > 1 {
		if offer = offers[mates[0]]; offer.Failure != "" {
			failure = errors.New(offer.Failure)
		} else if m.file == nil {
			m.file, failure = open(cards[mates[0]].PID, offer.FD, offer.Name)
		}
		if failure == nil {
			m.memory, failure = mapShared(m.file, fileBytes(len(mates)), slices.Index(mates, c.Rank))
		}
	}
	if failure != nil {
		outcome.Failure = failure.Error()
	}
	return c.swap(outcome)
}

// explain warns of a rank of this host that is no member. If any rank insists
// in vain, all ranks get that as an error.
func (c Config) explain(cards, outcomes []card) error {
	hosts := map[string][]int{}
	for rank, card := range cards {
		hosts[card.Host] = append(hosts[card.Host], rank)
	}
	obstacle := func(rank int) error {
		for _, other := range hosts[cards[rank].Host] {
			why := cmp.Or(outcomes[rank].Failure, outcomes[other].Failure)
			if cards[other].Realm == "" {
				why = "its route is " + string(peer.Network)
			} else if cards[other].Realm != cards[rank].Realm {
				why = "it runs as another user, or in another container"
			}
			if other != rank && why != "" {
				return fmt.Errorf("rank %d cannot share memory with rank %d of its host: %s", rank, other, why)
			}
		}
		return nil
	}
	for rank, card := range cards {
		if card.Insists {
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

func (c Config) swap(own card) ([]card, error) {
	data, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	all, err := c.Share(data)
	if err != nil {
		return nil, err
	}
	cards := make([]card, len(all))
	for rank, data := range all {
		if err := json.Unmarshal(data, &cards[rank]); err != nil {
			return nil, fmt.Errorf("what rank %d says of its shared memory: %w", rank, err)
		}
	}
	return cards, nil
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
