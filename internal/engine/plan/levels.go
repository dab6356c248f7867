package plan

import "slices"

// levels describes this rank's place in a reduction in two levels. Shards and
// their owners are as in the flat form. In every domain one rank holds each
// shard, and only that holder sends or receives it across domains.
type levels struct {
	// inside carries the rounds within a domain, and across those between domains.
	inside, across Level
	// local lists the ranks of this rank's domain, and place is its index among them.
	local []int
	place int
	// holders lists the rank that holds this rank's shard in each domain. Among equal domains that is its rail.
	holders []int
	// held[k][place] lists the parts of chunk k that a local rank holds, in the
	// order that their owners have in the communicator between the domains.
	held [][][]part
}

// assignHolders gives every part of every chunk its holder in this rank's domain.
func (r *reduction) assignHolders() levels {
	d := r.Domains
	home := d.of[r.Rank]
	l := levels{local: d.members[home], place: d.place(r.Rank), held: make([][][]part, r.chunks)}
	if r.inner {
		l.inside, l.across = Domain, Rail
	}
	for domain := range d.members {
		l.holders = append(l.holders, d.holder(domain, r.Rank))
	}
	for k := range l.held {
		l.held[k] = make([][]part, len(l.local))
		for _, p := range r.cut.at(k) {
			place := d.place(d.holder(home, p.rank))
			l.held[k][place] = append(l.held[k][place], p)
		}
		if r.inner {
			for _, parts := range l.held[k] {
				slices.SortFunc(parts, func(a, b part) int { return d.of[a.rank] - d.of[b.rank] })
			}
		}
	}
	return l
}

// mostHeld returns the most that measure gives for what this rank holds of any chunk.
func (l *levels) mostHeld(measure func([]part) int) (most int) {
	for _, byPlace := range l.held {
		most = max(most, measure(byPlace[l.place]))
	}
	return most
}
