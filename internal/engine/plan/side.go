package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Side is the source or the destination of a call, divided into legs. A leg is the
// pieces that go to one rank or come from it, together with their codec.
//
// An exchange with new splits is planned at every call. To keep that quick, the
// lists that have an entry for each rank hold no pointers, and only an index for a codec.
type Side struct {
	Layout
	codecs []format.Spec
	choice []uint8 // each rank's index in codecs, or nil if there is one
}

// Codec returns the codec of a rank's pieces. In a reduction that is the rounded pieces' codec.
func (s *Side) Codec(rank int) format.Spec { return s.codecs[s.index(rank)] }

func (s *Side) index(rank int) uint8 {
	if s.choice == nil {
		return 0
	}
	return s.choice[rank]
}

// side gives every leg the codec that the policy has for it.
func (c *Params) side(l Layout, sends bool) Side {
	if _, fixed := c.Policy.(Fixed); fixed && c.MinBytes == 0 {
		return Side{Layout: l, codecs: []format.Spec{c.codec(0, 0, 1, 1)}}
	}
	s := Side{Layout: l, codecs: []format.Spec{c.Exact}, choice: make([]uint8, c.Ranks)}
	for peer := range c.Ranks {
		pieces, from, to := l.Of(peer), peer, c.Rank
		if len(pieces) == 0 {
			continue
		}
		if sends {
			from, to = to, from
		}
		codec := c.codec(from, to, count(pieces), pieces[0].Cols)
		if !slices.Contains(s.codecs, codec) {
			s.codecs = append(s.codecs, codec)
		}
		s.choice[peer] = uint8(slices.Index(s.codecs, codec))
	}
	return s
}

// Describe says what both ends of a leg must agree on.
func (s *Side) Describe(rank int) string {
	var shapes []string
	for _, p := range s.Of(rank) {
		shapes = append(shapes, fmt.Sprintf("%dx%d", p.Rows, p.Cols))
	}
	if shapes == nil {
		return "nothing"
	}
	return fmt.Sprintf("%s values as %v", strings.Join(shapes, " + "), s.Codec(rank))
}
