package gpukernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

// choose picks the kernel for the call's pieces. A launch of long rows may still
// have to take another encoder.
func (p *plan) choose(pieces []format.Piece) Kernel {
	switch {
	case p.sums() && fuses(p.Spec, p.Sum.Spec):
		return sumEncoder(p.Sum.Spec)
	case p.sums() || p.Residual != 0:
		return encodeGeneral
	case !p.Decode:
		return encode
	case p.Terms > 1 || p.Add && p.rotated():
		return sumDecode
	case p.Add:
		return decodeAdd
	case p.allWide(pieces):
		return decodeWide
	}
	return decode
}

// longRowEncoder picks the kernel for a launch that has a row longer than a tile.
func (p *plan) longRowEncoder() Kernel {
	if p.kernel != encode {
		return encodeGeneral
	}
	for _, piece := range p.arguments.pieces[:p.arguments.count] {
		if piece.tileSlots != 0 {
			return encodeGeneral
		}
	}
	return encodeLong
}

func sumEncoder(terms format.Spec) Kernel {
	switch terms.Kind() {
	case format.None:
		return sumEncode32
	case format.BF16, format.FP16:
		return sumEncode16
	}
	return sumEncode
}

// allWide reports whether every access can move eight values, and no pieces would be better woven.
func (p *plan) allWide(pieces []format.Piece) bool {
	for _, piece := range pieces {
		stride := piece.Stride
		if piece.Rows == 1 {
			stride = 0
		}
		mayWeave := !p.rotated() && len(pieces) > 1 && piece.Cols <= maxWovenCols && stride > piece.Cols
		if !piece.Empty() && (mayWeave || p.vector(piece.Offset, piece.Cols, stride) < 8) {
			return false
		}
	}
	return true
}
