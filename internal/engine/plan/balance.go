package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// Each rank adds a hash for every leg that it sends, and subtracts one for every
// leg that it expects. So one integer from each rank tells all of them whether
// every pair agrees, although a split is known only to its two ends.

// hashLeg hashes the digest of what one rank sends to another, with the two ranks and the salt.
func (c *Params) hashLeg(from, to int, digest uint64) uint64 {
	return mix(digest + c.Salt + (uint64(from)<<32|uint64(to))*golden)
}

// digest hashes the shapes of a leg. They decide its codec, since the ranks agree
// on the policy through the salt.
func digest(pieces []format.Piece) (d uint64) {
	for i := range pieces {
		d = ((d+uint64(pieces[i].Rows))*golden + uint64(pieces[i].Cols)) * 0xD1342543DE82EF95
	}
	return d
}

const golden = 0x9E3779B97F4A7C15

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}
