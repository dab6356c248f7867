//go:build race

package kernel

import (
	"runtime"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// tellRaceDetector reports the bytes of a piece, which assembly touches unseen.
func (c *Job) tellRaceDetector(p format.Piece, at int) {
	onData, onTensor := runtime.RaceWriteRange, runtime.RaceReadRange
	if c.Decode {
		onData, onTensor = onTensor, onData
	}
	for term := range c.Terms {
		onData(unsafe.Pointer(&c.Data[at+term*(len(c.Data)/c.Terms)]), c.Spec.Size(p.Rows, p.Cols))
	}
	for term := range c.Sum.Terms {
		runtime.RaceReadRange(unsafe.Pointer(&c.Summands[c.part.summedAt+term*c.summandBytes()]), c.Sum.Spec.Size(p.Rows, p.Cols))
	}
	for row := range p.Rows {
		index := p.Offset + row*p.Stride
		if !c.sums() {
			onTensor(unsafe.Pointer(&c.Tensor[index*c.DType.Size()]), p.Cols*c.DType.Size())
		}
		if c.Residual != nil {
			runtime.RaceWriteRange(unsafe.Pointer(&c.Residual[index]), 4*p.Cols)
		}
	}
}
