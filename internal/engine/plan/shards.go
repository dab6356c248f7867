package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// largestGroup is a multiple of every codec's group.
const largestGroup = 4096

// balanced gives each rank one stretch of a flat tensor, cut between groups.
// The last ranks' may be short or empty. Each segment starts a new group.
func balanced(segments []int, ranks int, codec format.Spec) Layout {
	runs, unit, units := runs(segments, codec), max(codec.Group(), 1), 0
	for _, values := range runs {
		units += ceilDiv(values, unit)
	}
	l, share := newLayout(ranks), ceilDiv(units, ranks)*unit
	room := share
	for _, values := range runs {
		for values > 0 {
			if room == 0 {
				l.endRank()
				room = share
			}
			taken := min(values, room)
			l.stack(1, taken)
			values, room = values-taken, room-roundUp(taken, unit)
		}
	}
	for len(l.ends) < ranks {
		l.endRank()
	}
	return l
}

// pinned spreads each segment over the ranks by a hash of its name and its size alone.
//
// Under error feedback the owner of a value keeps the error of its sum. Owners
// that do not depend on a segment's neighbours make results independent of how
// DDP fills its buckets, which differs between a resumed run and one that never
// stopped.
func pinned(segments, names []int, ranks int) Layout {
	l := newLayout(ranks)
	for rank := range ranks {
		l.Values = 0
		for i, length := range segments {
			share := ceilDiv(length, ranks*largestGroup) * largestGroup
			start := (rank + ranks - names[i]%ranks) % ranks * share
			values := max(0, min(share, length-start))
			l.add(format.Piece{Offset: l.Values + start, Rows: 1, Cols: values, Stride: values})
			l.Values += length
		}
		l.endRank()
	}
	return l
}

// Origin returns where a rank's first piece starts.
func (l Layout) Origin(rank int) int {
	if pieces := l.Of(rank); len(pieces) > 0 {
		return pieces[0].Offset
	}
	return 0
}

func (l Layout) bytes(codec format.Spec) int { return size(codec, l.pieces) }

// digest hashes a layout that all ranks know.
func (l Layout) digest() (digest uint64) {
	for _, p := range l.pieces {
		digest = mix(mix(mix(digest+uint64(p.Offset))+uint64(p.Rows)) + uint64(p.Cols))
	}
	for _, end := range l.ends {
		digest = mix(digest + uint64(end))
	}
	return digest
}
