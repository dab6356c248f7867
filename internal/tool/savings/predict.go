package savings

import (
	"math"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
)

// Link is what an exchange runs on.
type Link struct {
	Rate    bitrate.Rate // that one rank can send to all its peers
	Latency float64      // seconds
	Share   float64      // of a rank's tensor that crosses the link
}

// Work is what a rank does for an exchange, however fast the link.
type Work struct {
	Speed float64 // bytes of float32 a second
	// Pipelined work overlaps with sending; other work comes before and after it.
	Pipelined bool
}

// KernelWork is an encoding and a decoding at these speeds.
func KernelWork(encode, decode float64) Work { return Work{Speed: 1 / (1/encode + 1/decode)} }

// Prediction is the time of an all-to-all in which every rank sends the tensor,
// split evenly. The two baselines pay for the link alone.
type Prediction struct {
	Seconds        float64 `json:"seconds"`
	Float32Seconds float64 `json:"float32_seconds"`
	BF16Seconds    float64 `json:"bf16_seconds"`
	// The link speeds above which the baseline is faster; 0 where it always is.
	Float32BreakEven bitrate.Rate `json:"float32_break_even_bits_per_second"`
	BF16BreakEven    bitrate.Rate `json:"bf16_break_even_bits_per_second"`
}

// Predict times a number of exchanges that together send r's values.
func (l Link) Predict(r Result, w Work, exchanges int) Prediction {
	// Times add as a p-norm. A pipeline never overlaps perfectly: it takes the
	// longer time where one dominates, and about 1.4 times that where they are equal.
	p := 1.0
	if w.Pipelined {
		p = 2
	}
	work, latency := 4*float64(r.Values)/w.Speed, float64(exchanges)*l.Latency
	bits := func(bytes int64) float64 { return 8 * l.Share * float64(bytes) }
	sending := func(bytes int64) float64 { return bits(bytes) / float64(l.Rate) }
	breakEven := func(baseline int64) bitrate.Rate {
		if r.EncodedBytes >= baseline {
			return 0
		}
		return bitrate.Rate(math.Pow(math.Pow(bits(baseline), p)-math.Pow(bits(r.EncodedBytes), p), 1/p) / work)
	}
	return Prediction{
		Seconds:        latency + math.Pow(math.Pow(sending(r.EncodedBytes), p)+math.Pow(work, p), 1/p),
		Float32Seconds: latency + sending(4*r.Values), Float32BreakEven: breakEven(4 * r.Values),
		BF16Seconds: latency + sending(2*r.Values), BF16BreakEven: breakEven(2 * r.Values),
	}
}
