package gpucodec

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// selfTestBytes is enough device memory for each trial of selfTest.
const selfTestBytes = 512 << 10

// selfTest compares each kernel of a module with the CPU, on each type of
// tensor, with wide and narrow accesses.
func (d *Device) selfTest(id gpukernel.Module, m *module) error {
	random := rand.New(rand.NewPCG(1, 1))
	if id == gpukernel.Delta {
		return m.selfTestDelta(random)
	}
	for i, name := range id.Samples() {
		spec, err := format.Parse(name)
		if err != nil {
			return err
		}
		for _, t := range selfTrials(spec, i) {
			if err := t.run(d, m, d.scratch, selfTestBytes, random); err != nil {
				return fmt.Errorf("the self-test of %s on %v failed, so this GPU or driver cannot be trusted with it: %w", name, t.dtype, err)
			}
		}
	}
	return nil
}

// selfTrials lists a codec's trials. Each turn pairs the paths with other types.
func selfTrials(spec format.Spec, turn int) []trial {
	pieces := []format.Piece{
		{Offset: 0, Rows: 3, Cols: 600, Stride: 768},
		{Offset: 604, Rows: 3, Cols: 36, Stride: 768},
		{Offset: 641, Rows: 3, Cols: 13, Stride: 768},
		{Offset: 656, Rows: 3, Cols: 70, Stride: 768},
	}
	// Those are decoded as one wide row, and these are not. The last is longer
	// than a block holds at once.
	long := append(slices.Clip(pieces), format.Piece{Offset: 2304, Rows: 1, Cols: 4104})
	short, wide := []format.Piece{{Offset: 3, Rows: 1, Cols: 1030}}, []format.Piece{{Rows: 2, Cols: 4096, Stride: 4104}}
	trials := []trial{
		{pieces: pieces},
		{pieces: long, feedback: 0.5, skew: [4]int{2: 3}, factor: 0.3, add: true},
		{pieces: long, gap: 3, saturate: true},
		{pieces: wide},
		// More terms than two batches of shared memory hold.
		{pieces: short, sum: format.Sum{Spec: spec, Terms: 45, Factor: 0.3, Limit: 300}, skew: [4]int{3: 5}, terms: 45},
		{pieces: wide, sum: format.Sum{Spec: spec, Terms: 3, Factor: 1}, feedback: 1, terms: 3, multiprocessors: 1},
	}
	for range 2 { // So at least one has 16-bit values.
		trials = append(trials, trial{pieces: long[len(pieces):]})
	}
	if gpukernel.ScratchBytes(spec, format.Spec{}, 1) == 0 { // Else another module would add the terms.
		for _, dtype := range []format.DType{format.Float32, format.BFloat16 + format.DType(turn%2)} {
			trials = append(trials, trial{pieces: pieces, sum: format.Sum{Spec: format.Exact(dtype), Terms: 3, Factor: 1}})
		}
	}
	for i := range trials {
		t := &trials[i]
		last := t.pieces[len(t.pieces)-1]
		t.spec, t.dtype, t.values = spec, format.DType((turn+i+1)%3), last.Offset+(last.Rows-1)*last.Stride+last.Cols
	}
	return trials
}
