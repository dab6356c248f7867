// Package kernel encodes and decodes host memory.
//
// reference.go is the portable kernel, which defines every result. The tuned
// kernels share one skeleton: tile.go cuts a piece into tiles that fit the
// first-level cache, and hands them to the assembly that gen writes.
package kernel

//go:generate go run -C gen .

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Job is one checked request to encode or decode.
type Job struct {
	Spec   format.Spec
	Decode bool
	Data   []byte // The encoded side.
	Tensor []byte // The other side: little-endian values of DType.
	DType  format.DType
	Factor float32 // Multiplies the decoded sum, or the residual.
	Terms  int     // At least 1.
	Add    bool

	// Offsets, if not nil, is where each piece's bytes start in each term of
	// Data, which then only has to cover them.
	Offsets []int

	// Saturate clamps finite decoded values to DType's range, after Factor and before Add.
	Saturate bool

	// With Sum.Terms > 0, an encoding reads Summands and not Tensor. They are the
	// terms, one after another, and each is the pieces back to back, unless
	// SummandOffsets says where in a term each piece starts.
	Sum            format.Sum
	Summands       []byte
	SummandOffsets []int

	Key      uint64    // For format.Draw.
	Residual []float32 // Nil without error feedback.

	part part // In a worker's copy of the call.
}

// written is the size in bytes of the call's destination.
func (c *Job) written(pieces []format.Piece) (size int) {
	if c.Decode {
		return len(c.Tensor)
	}
	for _, p := range pieces {
		size += c.Spec.Size(p.Rows, p.Cols)
	}
	return size
}

// kernel is one implementation of all the codecs.
type kernel struct {
	name string
	simd *simd // Nil for the reference.
	runs bool  // On this CPU.
}

// available lists the kernels that this CPU runs, fastest first.
func available() []kernel {
	all := append(builtKernels(), kernel{name: "scalar", runs: true})
	return slices.DeleteFunc(all, func(k kernel) bool { return !k.runs })
}

const variable = "MXCOMM_KERNEL"

var chosen = sync.OnceValues(func() (kernel, error) { return choose(os.Getenv(variable)) })

func choose(setting string) (kernel, error) {
	var names []string
	for _, k := range available() {
		if want := strings.TrimSpace(setting); want == "" || strings.EqualFold(want, k.name) {
			return k, nil
		}
		names = append(names, k.name)
	}
	return kernel{}, fmt.Errorf("%s=%q is no kernel that this CPU can run; it runs %s",
		variable, setting, strings.Join(names, ", "))
}

// Name is the kernel in use.
func Name() (string, error) {
	k, err := chosen()
	return k.name, err
}

// Run carries out a call on pieces that have passed format's Check.
func Run(c Job, pieces []format.Piece) error {
	k, err := chosen()
	if err == nil {
		k.run(&c, pieces)
	}
	return err
}
