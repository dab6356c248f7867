package plan

import "github.com/mxcomm/mxcomm/internal/codec/format"

// A collective must be told its lengths, so under the codec delta the host waits for them. A rank
// therefore encodes a batch of its chunks at once, and the ranks exchange all of those lengths together.

// hasHeads reports whether the messages travel in Gathers. If not, each batch is one chunk.
func (x *changes) hasHeads() bool {
	shape, _ := x.shapeOf(Rail, x.Held > 1 && x.Values > 0)
	return shape == Gather
}

// batchOf returns the number of chunk k's batch, and the range of its chunks. Only the first batch can be
// short. The host is free once it has the last one's lengths, and the GPU then has work for a while.
func (x *changes) batchOf(k int) (number, first, end int) {
	short := roundUp(x.chunks, x.Batch) - x.chunks
	number = (k + short) / x.Batch
	return number, max(0, number*x.Batch-short), (number+1)*x.Batch - short
}

// headBytes is the size of each head in the batch that starts with chunk k.
func (x *changes) headBytes(k int) int { return roundUp(format.DeltaUnchanged(x.count(k)), 16) }

// head is where the head of a shard's chunk k lies, once its batch's have been gathered.
func (x *changes) head(k, held int) Span {
	number, first, end := x.batchOf(k)
	bytes := x.headBytes(first)
	return Span{x.heads.at(number) + (held*(end-first)+k-first)*bytes, bytes}
}

// beginBatch has an op encode this rank's parts of a batch, if its chunk is the first of one.
// It returns the heads that must travel then.
func (x *changes) beginBatch(work *Changes) *Heads {
	_, first, end := x.batchOf(work.Chunk)
	if work.Chunk != first {
		return nil
	}
	own := work.Own
	for k := first; k < end; k++ {
		work.Encodes = append(work.Encodes, x.part(k, own.Held))
	}
	if !x.hasHeads() {
		return nil
	}
	bytes := (end - first) * own.Head.Bytes
	heads := &Heads{end - first, Span{own.Message.At, bytes}, Span{x.head(first, 0).At, x.Held * bytes}}
	if heads.Count > 1 {
		heads.Out.At = own.Head.At
		for _, part := range work.Encodes {
			work.Copies = append(work.Copies, Copy{Place{InWorkspace, part.Head.At}, Place{InWorkspace, part.Message.At}, part.Head.Bytes})
		}
	}
	return heads
}
