package plan

import (
	"fmt"
	"slices"
)

// Domains divides a group into sets of ranks that a fast link joins. They are
// numbered in the order of their first ranks. Nil stands for a single domain.
type Domains struct {
	of       []int   // each rank's domain
	members  [][]int // each domain's ranks, in rank order
	position []int   // each rank's index when the lists in members are joined
	digest   uint64
}

// NewDomains puts ranks with equal labels in one domain. It returns nil if all are equal.
func NewDomains[Label comparable](labels []Label) *Domains {
	d, numbers := &Domains{position: make([]int, len(labels))}, map[Label]int{}
	for rank, label := range labels {
		number, known := numbers[label]
		if !known {
			number, d.members = len(d.members), append(d.members, nil)
			numbers[label] = number
		}
		d.of, d.members[number] = append(d.of, number), append(d.members[number], rank)
		d.digest = mix(d.digest + golden + uint64(number))
	}
	if len(d.members) < 2 {
		return nil
	}
	position := 0
	for _, members := range d.members {
		for _, rank := range members {
			d.position[rank] = position
			position++
		}
	}
	return d
}

// Of returns a rank's domain.
func (d *Domains) Of(rank int) int {
	if d == nil {
		return 0
	}
	return d.of[rank]
}

func (d *Domains) String() string {
	return fmt.Sprintf("%d domains (%08x)", len(d.members), uint32(d.digest))
}

// Nested reports whether two levels send fewer bytes between the domains than one.
func (d *Domains) Nested() bool { return d != nil && len(d.members) < len(d.of) }

// Equal reports whether all domains have the same number of ranks, so that every rank has a rail.
func (d *Domains) Equal() bool {
	return d != nil && !slices.ContainsFunc(d.members, func(ranks []int) bool { return len(ranks) != len(d.members[0]) })
}

// Inner returns a rank's index in its communicator of the Domain or the Rail, and
// that communicator's size. The domains must be Equal.
func (d *Domains) Inner(level Level, rank int) (index, size int) {
	if level == Rail {
		return d.of[rank], len(d.members)
	}
	return d.place(rank), len(d.members[0])
}

// place returns a rank's index among those of its domain.
func (d *Domains) place(rank int) int {
	return d.position[rank] - d.position[d.members[d.of[rank]][0]]
}

// remotePeers counts the ranks of a rank's communicator that are in other domains.
func (d *Domains) remotePeers(level Level, rank int) int {
	switch {
	case d == nil || level == Domain:
		return 0
	case level == Rail:
		return len(d.members) - 1
	}
	return len(d.of) - len(d.members[d.of[rank]])
}

// consecutive reports whether the domains follow one another in rank order.
func (d *Domains) consecutive() bool {
	for rank, position := range d.position {
		if position != rank {
			return false
		}
	}
	return true
}

// holder returns the rank through which a domain deals with an owner's shard. In
// the owner's domain that is the owner. Among equal domains it is the rank at the
// owner's place, which usually has its NIC on the same rail.
func (d *Domains) holder(domain, owner int) int {
	if d.of[owner] == domain {
		return owner
	}
	return d.members[domain][d.position[owner]%len(d.members[domain])]
}

// stockBetween is a rank's share of the values that a stock ring sends out of its
// domain, in one pass over a tensor.
func (d *Domains) stockBetween(rank, values int) int {
	if d == nil {
		return 0
	}
	return (values - values/len(d.of)) / len(d.members[d.of[rank]])
}
