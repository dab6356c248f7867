package trial

import (
	"bytes"
	"context"
	"crypto/sha256"
	"math"
	"slices"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Shards is the layout of a reduction of Gaussian values, so many to a shard.
// Each rank's tensor is one row of the matrix. Its Columns are then the terms
// of its shard, against which it checks that part of the result.
func Shards(ranks, values int) all2all.Layout {
	return all2all.Layout{Batch: slices.Repeat([]int{1}, ranks), Dims: slices.Repeat([]int{values}, ranks)}
}

// span is a range of values.
type span struct{ start, len int }

func (s span) of(values []float32) []float32 { return values[s.start:][:s.len] }

// operands returns the parts of Out and of Rows that a reduction takes.
func (s Spec) operands(rank int) (dst, src span) {
	shard := s.Layout.Dims[rank]
	own, whole := span{rank * shard, shard}, span{0, Sum(s.Layout.Dims)}
	switch s.Collective {
	case ReduceScatter:
		return own, whole
	case AllGather:
		return whole, own
	default:
		return whole, whole
	}
}

// checkReduction compares this rank's shard of the result with the exact one,
// and all of the result with rank 0's. Together the ranks cover every value.
func (p *Pass) checkReduction(ctx context.Context, g *all2all.Group, s Spec, t Tensors, policy plan.Policy) error {
	allowed, err := measureTolerance(policy, g.Size(), len(t.Rows), s.Collective.Phases())
	if err != nil {
		return err
	}
	shard := s.Layout.Dims[g.Rank()]
	own, terms := span{g.Rank() * shard, shard}, t.Columns
	if s.Collective == AllGather {
		terms = own.of(t.Rows)
	}
	p.checkSum(own.of(t.Out), terms, allowed)
	if s.Collective == ReduceScatter {
		return nil
	}
	digest := sha256.Sum256(raw.Bytes(t.Out))
	digests, err := g.Share(ctx, digest[:])
	if err == nil && !bytes.Equal(digests[0], digest[:]) {
		p.Wrong = int64(len(t.Out))
	}
	return err
}

// sumBlock values are judged together. One value's error says little under a
// 4-bit codec, while a block's shows a term that is missing or counted twice.
const sumBlock = 4096

// tolerance is the error that codecs explain, over the deviation of the result.
type tolerance struct {
	typical float64 // root mean square
	clipped float64 // of a rare value, beyond that
}

// rotatedClip is how far a Gaussian value may lie beyond the last level of a
// rotated codec. In rot8 one such value can outweigh the rest of its block.
const rotatedClip = 3

// checkSum compares got with the sum of the rows of terms, which are standard
// normal.
func (p *Pass) checkSum(got, terms []float32, allowed tolerance) {
	count := float64(len(terms) / len(got))
	// Each addition in float32 rounds too.
	typical := allowed.typical + 0x1p-24*math.Sqrt(count)
	for start := 0; start < len(got); start += sumBlock {
		block, noise := got[start:min(len(got), start+sumBlock)], 0.0
		for i, v := range block {
			exact := 0.0
			for at := start + i; at < len(terms); at += len(got) {
				exact += float64(terms[at])
			}
			miss := float64(v) - exact
			if noise += miss * miss; miss-miss == 0 { // finite
				p.Noise, p.Signal = p.Noise+miss*miss, p.Signal+exact*exact
			} else {
				p.NonFinite++
			}
		}
		// Half as much again as expected, and room for one far value in a short block.
		limit := typical*(1.5*math.Sqrt(float64(len(block)))+12) + allowed.clipped
		if !(math.Sqrt(noise/count) <= limit) {
			p.Wrong += int64(len(block))
		}
	}
}

// measureTolerance rounds Gaussian values with each codec that the policy has for
// messages of up to so many values, and allows for the coarsest.
func measureTolerance(policy plan.Policy, ranks, most, roundings int) (tolerance, error) {
	codecs := map[compress.Codec]bool{}
	for values := most; values > 0; values /= 2 {
		for pair := range ranks * ranks {
			codecs[compress.Codec(policy.Codec(pair/ranks, pair%ranks, values, values))] = true
		}
	}
	sent := sample.Gaussian(1 << 16)
	got, worst := make([]float32, len(sent)), tolerance{}
	for c := range codecs {
		encoded := make([]byte, c.Size(1, len(sent)))
		if err := c.Encode(encoded, sent); err != nil {
			return worst, err
		}
		if err := c.Decode(got, encoded); err != nil {
			return worst, err
		}
		var p Pass
		p.checkSum(got, sent, tolerance{})
		worst.typical = max(worst.typical, p.RelError()*math.Sqrt(float64(roundings)))
		if format.Spec(c).Kind().Rotated() {
			worst.clipped = rotatedClip
		}
	}
	return worst, nil
}
