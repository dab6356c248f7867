package plan

import (
	"sync"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// spares keeps lists of one item a rank for later plans. An exchange with new
// splits is planned at every call, and fresh memory costs more than the planning.
type spares[T any] struct{ pool sync.Pool }

var (
	sparePieces   spares[format.Piece]
	spareEnds     spares[int]
	spareParts    spares[part]
	spareMessages spares[Message]
)

// take returns an empty list with room for so many.
func (s *spares[T]) take(room int) []T {
	if list, ok := s.pool.Get().(*[]T); ok && cap(*list) >= room {
		return (*list)[:0]
	}
	return make([]T, 0, room)
}

func (s *spares[T]) give(list []T) {
	if cap(list) > 0 {
		s.pool.Put(&list)
	}
}

// Recycle ends the use of an all-to-all's plan, and of the two layouts that it
// was made from, which must share no memory.
func (p *Plan) Recycle() {
	for _, side := range []*Side{&p.Send, &p.Recv} {
		sparePieces.give(side.pieces)
		spareEnds.give(side.ends)
	}
	if len(p.Steps) > 0 && p.Steps[0].Start != nil {
		spareMessages.give(p.Steps[0].Start.Send)
		spareMessages.give(p.Steps[0].Start.Recv)
	}
	*p = Plan{}
}
