package bases

import (
	"fmt"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Lease is the bases of one call, and what the call has sent with them.
type Lease struct {
	Shards *plan.Shards
	DType  format.DType
	// Address is where the bases lie. Each has the first Kept values of its shard. They are
	// laid out chunk after chunk, so that one copy can move a chunk of many shards.
	Address uintptr
	Kept    int
	// Bytes counts the encoded bytes for other ranks, and Between those for other domains.
	// Uncached counts the bytes of values that went to other ranks with no base.
	Bytes, Between, Uncached int
	// Lengths are those of the round that has last arrived, if its link has read them. On a GPU it must.
	Lengths Lengths
}

// Lengths are what a link has learnt of a round that varies.
type Lengths struct {
	// Stride, unless 0, is how far apart the link has put the messages, from the start of the round's In.
	Stride int
	// Own is the length of this rank's message, and Sent what travelled for it, padding included.
	Own, Sent int
	// Arrivals are in the order of the round's messages.
	Arrivals []int
}

// Arrival returns where the message of an op's arrival lies in the workspace. Whatever
// the link says, that is within the round's In or the message's head.
func (l *Lease) Arrival(work *plan.Changes, i int) plan.Span {
	part := &work.Arrivals[i]
	span := part.Message
	if l.Lengths.Stride > 0 {
		span.At = work.Inbox + part.Held*min(l.Lengths.Stride, span.Bytes)
	}
	if i < len(l.Lengths.Arrivals) {
		if l.Lengths.Arrivals[i] <= part.Head.Bytes {
			span = part.Head
		}
		span.Bytes = min(span.Bytes, l.Lengths.Arrivals[i])
	}
	return span
}

// Stride is the bytes from one base of so many values to the next. GPU kernels need them aligned.
func Stride(values int, t format.DType) int { return (values*t.Size() + 255) &^ 255 }

// Base returns where a part's base lies, and how many of its values have one.
func (l *Lease) Base(part *plan.Change) (address uintptr, count int) {
	if count = min(part.Count, l.Kept-part.Offset); count <= 0 {
		return 0, 0
	}
	return l.Address + uintptr(l.Shards.Held*part.Offset*l.DType.Size()+part.Held*Stride(count, l.DType)), count
}

// Count takes note that this rank's part travelled in so many bytes.
func (l *Lease) Count(part *plan.Change, bytes int) {
	_, based := l.Base(part)
	l.Bytes += bytes * l.Shards.Receivers
	l.Between += bytes * l.Shards.Remote
	l.Uncached += (part.Count - based) * l.DType.Size() * l.Shards.Receivers
}

// DecodeError says that a rank's message did not give the values that it had encoded.
type DecodeError struct {
	Rank  int
	Cause error
}

func (e *DecodeError) Error() string {
	return fmt.Sprintf("what rank %d sent does not decode: %v", e.Rank, e.Cause)
}

func (e *DecodeError) Unwrap() error { return e.Cause }
