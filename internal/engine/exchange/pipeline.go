package exchange

import (
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"sync"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/transport"
)

const (
	// A round is one chunk for each rank. Chunks shrink as a group grows, to
	// keep a round near roundBytes; between these bounds gRPC does well.
	roundBytes         = 8 << 20
	minChunk, maxChunk = 32 << 10, 256 << 10

	// maxRow is the longest encoded row with a single scale. It is one chunk, and
	// shares a message with the longest header.
	maxRow = transport.MaxMessage - 256<<10

	// maxLanes bounds the goroutines that send, and those that receive.
	maxLanes = 8
	// Workers bounds the calls to a Coder that run at once.
	Workers = 2*maxLanes + 1

	// Below inlineValues, starting goroutines costs more than it gains.
	inlineValues = 128 << 10
)

// Coder moves chunks between a Transfer's tensors and host memory. Calls with
// the same worker number, which is below Workers, never run at once.
type Coder interface {
	Encode(worker int, dst []byte, chunk Leg) error
	Decode(worker int, src []byte, chunk Leg, o compress.DecodeOptions) error
	// Keep passes a rank's own piece through the codec, if it has a quicker way
	// than Encode and Decode.
	Keep(out, in Leg) (kept bool, err error)
}

// pipeline moves one Op through the transport. Every goroutine takes its
// chunks in the same order, by round and then by distance between the ranks.
// So both ends of the earliest chunk not yet delivered are working on it, and
// bounded links cannot deadlock.
type pipeline struct {
	*Call
	coder               Coder
	out, in             []Chunks
	outRounds, inRounds int
}

// Pipeline encodes, sends, receives and decodes the call's legs, overlapped.
func (c *Call) Pipeline(coder Coder) error {
	size := c.g.size
	// A full chunk, with a header, fills a pooled message.
	budget := min(maxChunk, max(minChunk, roundBytes>>bits.Len(uint(size-1)))) - transport.Spare - headerSize
	p := &pipeline{Call: c, coder: coder}
	p.out, p.outRounds = Cut(c.op.Send, budget)
	p.in, p.inRounds = Cut(c.op.Recv, budget)
	values := 0
	for peer := range size {
		if err := errors.Join(CheckRow(p.out[peer], maxRow), CheckRow(p.in[peer], maxRow)); err != nil {
			return err
		}
		values += c.op.Send[peer].values() + c.op.Recv[peer].values()
	}
	// A link holds one message, so a single round can be sent before any is read.
	if p.outRounds <= 1 && values <= inlineValues {
		for worker, task := range p.tasks(1) {
			if err := task(worker); err != nil {
				return err
			}
		}
	} else if err := p.together(p.tasks(min(size-1, maxLanes, runtime.GOMAXPROCS(0)))); err != nil {
		return err
	}
	return c.checkBalance()
}

// CheckRow refuses chunks that hold a row of more than limit bytes.
func CheckRow(c Chunks, limit int) error {
	if first := c.At(0); first.Bytes() > limit {
		return fmt.Errorf("a row of %d values is too long for %v, which takes up to %d bytes a row: name a group size instead",
			first.Piece.Cols, first.Codec, limit)
	}
	return nil
}

// tasks lists the call's work, sending first. The peers are dealt out to lanes.
func (p *pipeline) tasks(lanes int) []func(worker int) error {
	tasks := make([]func(int) error, 0, 2*lanes+1)
	perLane := func(f func(worker, lane, lanes int) error) {
		for lane := range lanes {
			tasks = append(tasks, func(worker int) error { return f(worker, lane, lanes) })
		}
	}
	switch p.op.Pattern {
	case Permute:
		perLane(p.sendLane)
		tasks = append(tasks, p.keepOwn)
		perLane(p.receiveLane)
	case Sum:
		perLane(p.sendLane)
		tasks = append(tasks, p.sum)
	case Spread:
		tasks = append(tasks, p.spread)
		perLane(p.receiveLane)
	}
	return tasks
}

func (p *pipeline) together(tasks []func(worker int) error) error {
	errs := make([]error, len(tasks))
	var wg sync.WaitGroup
	for worker, task := range tasks {
		wg.Go(func() {
			err := task(worker)
			// The deadline stops every worker by itself. Any other error must
			// end the group now, to stop those that still wait.
			if err != nil && p.ctx.Err() == nil {
				err = p.settle(err)
			}
			errs[worker] = err
		})
	}
	wg.Wait()
	return weightiest(errs)
}

// has reports whether message k exists. The first always does: it has the header.
func (c Chunks) has(k int) bool { return k == 0 || k < c.Count }

func (p *pipeline) sendLane(worker, lane, lanes int) error {
	for k := range max(1, p.outRounds) {
		for step := 1 + lane; step < p.g.size; step += lanes {
			peer := p.to(step)
			if !p.out[peer].has(k) {
				continue
			}
			chunk := p.out[peer].At(k)
			msg, payload := p.compose(peer, k, chunk.Bytes())
			if err := p.encode(worker, payload, chunk); err != nil {
				msg.Release()
				return err
			}
			if err := p.send(peer, msg); err != nil {
				return err
			}
			if p.outRounds > 1 {
				// With few cores the codecs hold them all, and the link would stand
				// idle while the transport's writer waits for one.
				runtime.Gosched()
			}
		}
	}
	return nil
}

func (p *pipeline) receiveLane(worker, lane, lanes int) error {
	for k := range max(1, p.inRounds) {
		for step := 1 + lane; step < p.g.size; step += lanes {
			peer := p.from(step)
			if !p.in[peer].has(k) {
				continue
			}
			chunk := p.in[peer].At(k)
			err := p.receive(peer, k, chunk.Bytes(), func(payload []byte) error { return p.decode(worker, payload, chunk, 1) })
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// keepOwn passes this rank's own piece through the codec.
func (p *pipeline) keepOwn(worker int) error {
	if kept, err := p.coder.Keep(p.op.Send[p.g.rank], p.op.Recv[p.g.rank]); kept || err != nil {
		return err
	}
	return p.ownChunks(worker, p.out[p.g.rank].Count, func(int, []byte) error { return nil })
}

// spread encodes each chunk once, so that every rank decodes the same bytes.
func (p *pipeline) spread(worker int) error {
	return p.ownChunks(worker, max(1, p.outRounds), func(k int, encoded []byte) error {
		for step := 1; step < p.g.size; step++ {
			msg, payload := p.compose(p.to(step), k, len(encoded))
			copy(payload, encoded)
			if err := p.send(p.to(step), msg); err != nil {
				return err
			}
		}
		return nil
	})
}

// ownChunks encodes and decodes the first count chunks of this rank's own
// piece, and shows each to between while it is encoded.
func (p *pipeline) ownChunks(worker, count int, between func(k int, encoded []byte) error) error {
	out, in := p.out[p.g.rank], p.in[p.g.rank]
	scratch := transport.NewMessage(out.At(0).Bytes())
	defer scratch.Release()
	for k := range count {
		encoded := scratch.Data[:out.At(k).Bytes()]
		if err := p.encode(worker, encoded, out.At(k)); err != nil {
			return err
		}
		if err := between(k, encoded); err != nil {
			return err
		}
		if err := p.decode(worker, encoded, in.At(k), 1); err != nil {
			return err
		}
	}
	return nil
}

var roundPool = sync.Pool{New: func() any { return new([]byte) }}

// sum collects a round in rank order, and decodes it as one sum.
func (p *pipeline) sum(worker int) error {
	rank, size := p.g.rank, p.g.size
	round := roundPool.Get().(*[]byte)
	defer roundPool.Put(round)
	if need := size * p.in[rank].At(0).Bytes(); cap(*round) < need {
		*round = make([]byte, need)
	}
	for k := range max(1, p.inRounds) {
		chunk := p.in[rank].At(k)
		bytes := chunk.Bytes()
		terms := (*round)[:size*bytes]
		if err := p.encode(worker, terms[rank*bytes:][:bytes], p.out[rank].At(k)); err != nil {
			return err
		}
		for step := 1; step < size; step++ {
			peer := p.from(step)
			err := p.receive(peer, k, bytes, func(payload []byte) error {
				copy(terms[peer*bytes:], payload)
				return nil
			})
			if err != nil {
				return err
			}
		}
		if err := p.decode(worker, terms, chunk, size); err != nil {
			return err
		}
	}
	return nil
}

func (p *pipeline) encode(worker int, dst []byte, chunk Leg) error {
	if len(dst) == 0 {
		return nil
	}
	return p.coder.Encode(worker, dst, chunk)
}

func (p *pipeline) decode(worker int, src []byte, chunk Leg, terms int) error {
	if len(src) == 0 {
		return nil
	}
	return p.coder.Decode(worker, src, chunk, compress.DecodeOptions{Factor: p.op.Factor, Terms: terms})
}
