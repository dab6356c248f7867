// Package survey measures the size, error and speed of the codecs that auto chooses from.
package survey

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/topology"
)

// candidates are what auto chooses from. FP8 is not among them, as int8 has a
// quarter of its error in as many bytes; nor is fp16, which can overflow.
// The last two are over the default error limit.
var candidates = []string{
	"none", "bf16", "int8:32", "int8:128", "rot8", "rot6", "rot5", "rot4", "mx4:8", "mx4:16", "mx4:32", "rot3", "rot2",
}

// Codecs returns the candidates with their sizes and errors, and no speeds.
func Codecs() ([]topology.Codec, error) {
	const values = 1 << 16
	gaussian, decoded := sample.Gaussian(values), make([]float32, values)
	codecs := make([]topology.Codec, len(candidates))
	for i, name := range candidates {
		c := compress.MustParse(name)
		encoded := make([]byte, c.Size(1, values))
		if err := c.Encode(encoded, gaussian); err != nil {
			return nil, err
		}
		if err := c.Decode(decoded, encoded); err != nil {
			return nil, err
		}
		codecs[i] = topology.Codec{
			Name:          name,
			BytesPerValue: float64(len(encoded)) / values,
			Error:         Round(sample.RelError(decoded, gaussian)),
		}
	}
	return codecs, nil
}

// Round keeps the three digits that a measurement is worth.
func Round(x float64) float64 {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", x), 64)
	return rounded
}

// TimeCPU fills in the codecs' speeds on this process's share of the CPUs.
// Ranks that share a host should call it together.
func TimeCPU(ctx context.Context, codecs []topology.Codec) error {
	// Pieces the size of an exchange's chunks, from a tensor that outgrows L2.
	const values, pieces, rounds = 1 << 18, 8, 12
	src, dst := sample.Gaussian(values*pieces), make([]float32, values*pieces)
	encoded := make([]byte, 4*values)
	at := 0
	return timeCodecs(ctx, codecs, values, rounds, func(c compress.Codec) error {
		at = (at + values) % len(src)
		return c.Encode(encoded[:c.Size(1, values)], src[at:at+values])
	}, func(c compress.Codec) error {
		return c.Decode(dst[at:at+values], encoded[:c.Size(1, values)])
	})
}

// timeCodecs compares the codecs by their best times, which other processes
// hardly disturb. It then slows them all alike to the pace that the whole run
// kept, since an exchange shares the machine in the same way.
func timeCodecs(ctx context.Context, codecs []topology.Codec, values, rounds int, encode, decode func(compress.Codec) error) error {
	parsed := make([]compress.Codec, len(codecs))
	for i, c := range codecs {
		var err error
		if parsed[i], err = compress.Parse(c.Name); err != nil {
			return err
		}
	}
	best := slices.Repeat([][2]float64{{math.Inf(1), math.Inf(1)}}, len(codecs))
	var elapsed, ideal float64
	for round := range 1 + rounds {
		if err := ctx.Err(); err != nil {
			return err
		}
		for i, c := range parsed {
			for side, pass := range []func(compress.Codec) error{encode, decode} {
				start := time.Now()
				if err := pass(c); err != nil {
					return err
				}
				if took := max(time.Since(start), time.Nanosecond).Seconds(); round > 0 { // the first touches fresh memory
					best[i][side], elapsed = min(best[i][side], took), elapsed+took
				}
			}
		}
	}
	for _, times := range best {
		ideal += float64(rounds) * (times[0] + times[1])
	}
	bytes := 4 * float64(values) * ideal / elapsed
	for i, times := range best {
		codecs[i].Encode, codecs[i].Decode = Round(bytes/times[0]), Round(bytes/times[1])
	}
	return nil
}
