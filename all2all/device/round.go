package device

import (
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
)

// round is one chunk for each rank, encoded back to back in device memory.
type round struct {
	base   uintptr
	spans  []nccl.Span // by rank
	codecs []compress.Codec
	pieces []compress.Piece
}

// lay places chunk k of every leg. With shared set the legs are all alike, and
// one chunk serves every rank.
func (r *round) lay(legs []exchange.Chunks, k int, shared bool) {
	r.spans, r.codecs, r.pieces = r.spans[:0], r.codecs[:0], r.pieces[:0]
	next := r.base
	for rank, leg := range legs {
		if shared && rank > 0 {
			r.spans = append(r.spans, r.spans[0])
			continue
		}
		chunk := leg.At(k)
		r.spans = append(r.spans, nccl.Span{Addr: next, Bytes: chunk.Bytes()})
		r.codecs, r.pieces = append(r.codecs, chunk.Codec), append(r.pieces, chunk.Piece)
		next += uintptr(chunk.Bytes())
	}
}

// launches calls f for each run of ranks with one codec: once, unless codecs
// are chosen by link.
func (r *round) launches(f func(compress.Codec, gpu.Buffer, []compress.Piece) error) error {
	for first, end := 0, 0; first < len(r.pieces); first = end {
		bytes := 0
		for ; end < len(r.pieces) && r.codecs[end] == r.codecs[first]; end++ {
			bytes += r.spans[end].Bytes
		}
		if bytes == 0 {
			continue
		}
		if err := f(r.codecs[first], gpu.Buffer{Ptr: r.spans[first].Addr, Len: bytes}, r.pieces[first:end]); err != nil {
			return err
		}
	}
	return nil
}

func (r *round) encode(w work) error { return r.launches(w.encode) }

func (r *round) decode(w work) error {
	return r.launches(func(c compress.Codec, src gpu.Buffer, pieces []compress.Piece) error {
		o := compress.DecodeOptions{Factor: w.Factor}
		if w.Pattern == exchange.Sum {
			o.Terms, pieces = len(pieces), pieces[:1]
		}
		return w.decode(c, src, pieces, o)
	})
}
