package plan

import (
	"sync"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// listPool keeps lists of one item a rank for later plans. An exchange with new
// splits is planned at every call, and fresh memory costs more than the planning.
type listPool[T any] struct{ pool sync.Pool }

var (
	piecePool   listPool[format.Piece]
	endPool     listPool[int]
	partPool    listPool[part]
	messagePool listPool[Message]
)

// get returns an empty list with room for so many items.
func (s *listPool[T]) get(room int) []T {
	if list, ok := s.pool.Get().(*[]T); ok && cap(*list) >= room {
		return (*list)[:0]
	}
	return make([]T, 0, room)
}

func (s *listPool[T]) put(list []T) {
	if cap(list) > 0 {
		s.pool.Put(&list)
	}
}

// Recycle ends the use of an all-to-all's plan, and of the two layouts that it
// was made from, which must share no memory.
func (p *Plan) Recycle() {
	for _, side := range []*Side{&p.Send, &p.Recv} {
		piecePool.put(side.pieces)
		endPool.put(side.ends)
	}
	if len(p.Steps) > 0 && p.Steps[0].Start != nil {
		messagePool.put(p.Steps[0].Start.Send)
		messagePool.put(p.Steps[0].Start.Recv)
	}
	*p = Plan{}
}
