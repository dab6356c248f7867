// Package bases keeps what the codec delta has last sent and received, and chooses each call's base.
//
// Any base gives the right result if both ends have the same, and a poor one only costs
// bytes. So every rank of a group keeps the same list of entries, and changes it only by
// what all of them know: the order and shapes of the calls, and the outcomes of polls.
package bases

import (
	"math/bits"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Ages count the calls of one cache.
const (
	// A base is dead once it has been idle for so many times its longest gap between
	// two uses. Unless another needs its memory, it gets leastPatience calls in any case.
	gapsOfPatience, leastPatience = 4, 1024
	// An entry with no base remembers for so long that its traffic has been seen.
	remembered = 16384
	sweepEvery = 64
	// An entry that got less memory than it needs asks again at its 2nd, 4th, 8th use and so on, up to this interval.
	askEvery = 64
	// mostOnTrust bounds the bytes of tensors that are kept before they have come a second time.
	// A model's first pass looks just like traffic that never repeats.
	mostOnTrust = 512 << 20
	// A tensor of fewer bytes than leastForPoll travels whole in less time than it takes to find its base.
	leastForPoll = 16 << 10
)

// Cache is one rank's bases for one group. It serves one call at a time.
type Cache struct {
	budget *Budget
	calls  int
	// entries are in the order of their numbers, as are the lists in unkeyed, which are by shape.
	entries []*entry
	keyed   map[keyAndShape]*entry
	unkeyed map[uint64][]*entry
	// onTrust counts towards mostOnTrust. After a base has died unused, none is kept on trust again.
	onTrust int
	misled  bool
}

type keyAndShape struct{ key, shape uint64 }

// entry stands for a tensor that comes again and again.
type entry struct {
	keyAndShape
	// number is that of the call that made it, and the same on all ranks.
	number                    int
	uses, lastUse, longestGap int
	sample                    sample // of this rank's shard, if it sends one
	// kept is how many values of each shard have a base. They are its first.
	kept    int
	block   Block
	onTrust int
}

// NewCache returns an empty cache, whose memory counts against a budget.
func NewCache(budget *Budget) *Cache {
	return &Cache{budget: budget, keyed: map[keyAndShape]*entry{}, unkeyed: map[uint64][]*entry{}}
}

// Call is a call that needs bases. All ranks must have agreed on it, so that a refused call changes nothing.
type Call struct {
	Plan  *plan.Plan
	DType format.DType
	// Key, unless 0, names the tensor. Ranks need not have the same keys, if they repeat them alike.
	Key uint64
	// Values are this rank's shard, or evenly spaced values of it. With no key they find the nearest base.
	Values []byte
	// Allocate returns zeroed memory that the kernels can use as a base.
	Allocate func(bytes int) (Block, error)
	// Poll returns every rank's number. All ranks call it together, or none.
	Poll func(own int) ([]int, error)
}

// Lend returns the bases for a call. They are good until the next.
func (c *Cache) Lend(call Call) (*Lease, error) {
	if call.Key == 0 && tensorBytes(call) < leastForPoll {
		return &Lease{Shards: call.Plan.Changes, DType: call.DType}, nil
	}
	e, err := c.find(call)
	if err != nil {
		return nil, err
	}
	c.use(e)
	if e.kept < call.Plan.Changes.Values && c.mayAsk(e, call) {
		if err := c.grow(e, call); err != nil {
			return nil, err
		}
	}
	return &Lease{Shards: call.Plan.Changes, DType: call.DType, Address: e.block.Address, Kept: e.kept}, nil
}

// Close frees all bases.
func (c *Cache) Close() {
	for _, e := range c.entries {
		c.drop(e)
	}
}

func (c *Cache) find(call Call) (e *entry, err error) {
	id := keyAndShape{call.Key, call.Plan.Shards}
	var own sample
	if call.Key != 0 {
		e = c.keyed[id]
	} else {
		own = sampleOf(call.Values, call.DType)
		if e, err = c.elect(c.unkeyed[id.shape], &own, call); err != nil {
			return nil, err
		}
	}
	if c.calls++; e == nil {
		e = &entry{keyAndShape: id, number: c.calls, lastUse: c.calls}
		if c.entries = append(c.entries, e); call.Key != 0 {
			c.keyed[id] = e
		} else {
			c.unkeyed[id.shape] = append(c.unkeyed[id.shape], e)
		}
	}
	e.sample = own
	return e, nil
}

// elect returns the entry that most senders find nearest to their values, or nil if more find none near.
// It polls even if there is no candidate, since that poll may be how the ranks agree on the call.
func (c *Cache) elect(candidates []*entry, own *sample, call Call) (*entry, error) {
	const abstains, noneIsNear = -1, 0
	vote := abstains
	if call.Plan.Changes.Sends {
		vote = noneIsNear
		least := farthest
		for _, e := range candidates {
			if d := own.distance(&e.sample, least); d < least {
				vote, least = e.number, d
			}
		}
	}
	votes, err := call.Poll(vote)
	if err != nil {
		return nil, err
	}
	counts, winner := map[int]int{}, noneIsNear
	for _, vote := range votes {
		if counts[vote]++; vote != abstains && counts[vote] > counts[winner] {
			winner = vote
		}
	}
	if i, found := slices.BinarySearchFunc(candidates, winner, func(e *entry, number int) int { return e.number - number }); found {
		return candidates[i], nil
	}
	return nil, nil
}

func (c *Cache) use(e *entry) {
	e.uses, e.longestGap, e.lastUse = e.uses+1, max(e.longestGap, c.calls-e.lastUse), c.calls
	c.onTrust, e.onTrust = c.onTrust-e.onTrust, 0
	if c.calls%sweepEvery != 0 {
		return
	}
	c.evict(leastPatience)
	forgotten := func(e *entry) bool { return e.kept == 0 && c.calls-e.lastUse > remembered }
	c.entries = slices.DeleteFunc(c.entries, forgotten)
	clear(c.keyed)
	clear(c.unkeyed)
	for _, e := range c.entries {
		if e.key != 0 {
			c.keyed[e.keyAndShape] = e
		} else {
			c.unkeyed[e.shape] = append(c.unkeyed[e.shape], e)
		}
	}
}

// evict frees the bases that are dead, with so many calls as their least patience. A live base
// is never evicted: in a cycle that is larger than the cache, each would go just before its next use.
func (c *Cache) evict(patience int) {
	for _, e := range c.entries {
		if e.kept > 0 && c.calls-e.lastUse > max(patience, gapsOfPatience*e.longestGap) {
			c.misled = c.misled || e.onTrust > 0
			c.drop(e)
		}
	}
}

func (c *Cache) drop(e *entry) {
	c.budget.free(e.block)
	c.onTrust -= e.onTrust
	e.kept, e.block, e.onTrust = 0, Block{}, 0
}

// mayAsk reports whether an entry may ask for more memory now. Asking costs a poll or two.
func (c *Cache) mayAsk(e *entry, call Call) bool {
	if e.uses == 1 && call.Key == 0 {
		return !c.misled && c.onTrust+tensorBytes(call) <= mostOnTrust
	}
	return bits.OnesCount(uint(e.uses)) == 1 || e.uses%askEvery == 0
}

func tensorBytes(call Call) int {
	return call.Plan.Changes.Senders * call.Plan.Changes.Values * call.DType.Size()
}

// grow gives an entry as much base as every rank has room for. The new base starts as zeros.
func (c *Cache) grow(e *entry, call Call) error {
	// The first gaps say little: a model's last layer is gathered twice in a row.
	if e.uses > 2 {
		c.evict(gapsOfPatience * e.longestGap)
	}
	shards := call.Plan.Changes
	fits := shards.Values
	if room := c.budget.left() + e.block.bytes; room < shards.Held*Stride(fits, call.DType) {
		fits = room / shards.Held / call.DType.Size() / delta.TileValues * delta.TileValues
	}
	offers, err := call.Poll(fits)
	if err != nil || slices.Min(offers) <= e.kept {
		return err
	}
	c.drop(e)
	fits = min(fits, slices.Min(offers))
	got := fits
	if e.block, err = c.budget.allocate(shards.Held*Stride(fits, call.DType), call.Allocate); err != nil {
		got = 0 // The tensor travels whole, and the counts say so.
	}
	if offers, err = call.Poll(got); err != nil || slices.Min(offers) < fits {
		c.drop(e)
		return err
	}
	if e.kept = fits; e.uses == 1 && call.Key == 0 {
		e.onTrust = tensorBytes(call)
		c.onTrust += e.onTrust
	}
	return nil
}
