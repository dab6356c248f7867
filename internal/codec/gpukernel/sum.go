package gpukernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

// maxFusedGroup is the longest group whose lanes find its maximum among themselves.
const maxFusedGroup = 256

// fuses reports whether one launch adds terms in one codec and encodes them with another.
func fuses(to, from format.Spec) bool {
	return 0 < to.Group() && to.Group() <= maxFusedGroup && (from == to || !to.Kind().Rotated())
}

// ScratchBytes is the size of Job.Scratch for a sum of terms in one codec that
// is encoded with another, where the pieces have that many values in all.
func ScratchBytes(to, from format.Spec, values int) int {
	if fuses(to, from) {
		return 0
	}
	return 4 * values
}

// addIntoScratch is the first of a sum's two launches. It leaves the sums back
// to back, as one float32 term.
func (p *plan) addIntoScratch(c *Job, pieces []format.Piece) {
	p.packed = p.packed[:0]
	values := 0
	for _, piece := range pieces {
		p.packed = append(p.packed, format.Piece{Offset: values, Rows: piece.Rows, Cols: piece.Cols, Stride: piece.Cols})
		values += piece.Rows * piece.Cols
	}
	p.Job = Job{
		Spec: c.Sum.Spec, Decode: true, Bytes: c.Summands, Offsets: c.SummandOffsets, Values: c.Scratch, Factor: c.Sum.Factor,
		Terms: c.Sum.Terms, TermBytes: c.summandBytes(pieces), Multiprocessors: c.Multiprocessors,
	}
	p.run(p.packed, c.Sum.Overflow())
}

func (c *Job) sums() bool { return c.Sum.Terms > 0 }

// describeSum tells the kernel where the terms are, and what they are.
func (p *plan) describeSum(pieces []format.Piece) {
	a, s := &p.arguments, p.arguments.summands()
	a.values, a.terms, a.termBytes = uint64(p.Summands), uint32(p.Sum.Terms), uint64(p.summandBytes(pieces))
	a.verbatim = p.Sum == format.Sum{Terms: 1, Factor: 1} && p.Residual == 0
	s.factor, s.dtype = p.Sum.Factor, uint32(format.Float16)
	if p.Sum.Spec.Kind() == format.BF16 {
		s.dtype = uint32(format.BFloat16)
	}
	if !fuses(p.Spec, p.Sum.Spec) {
		a.packed = 1
	}
}

// summandBytes is the distance from one term of a sum to the next.
func (c *Job) summandBytes(pieces []format.Piece) (bytes int) {
	for _, p := range pieces {
		bytes += c.Sum.Spec.Size(p.Rows, p.Cols)
	}
	return max(bytes, c.SummandBytes)
}
