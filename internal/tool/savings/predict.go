package savings

import (
	"math"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
)

// Link is what an exchange runs on.
type Link struct {
	Rate    bitrate.Rate // that one rank can send to all its peers
	Latency float64      // seconds
	Load
}

// Load is what a collective asks of one rank, in multiples of its tensor.
type Load struct {
	Share      float64 // crosses the link
	StockShare float64 // crosses it in the stock collective
	Coded      float64 // is encoded and decoded
	Phases     int     // cross the link one after the other
}

// Plain is the load of an all-to-all that sends this share over the link.
func Plain(share float64) Load { return Load{Share: share, StockShare: share, Coded: 1, Phases: 1} }

// Work is what a rank does for an exchange, however fast the link.
type Work struct {
	Speed float64 // bytes of float32 a second
	// Pipelined work overlaps with sending; other work comes before and after it.
	Pipelined bool
}

// KernelWork is an encoding and a decoding at these speeds.
func KernelWork(encode, decode float64) Work { return Work{Speed: 1 / (1/encode + 1/decode)} }

// Prediction is the time of a collective on the tensor, split evenly. The two
// baselines are stock collectives, and pay for the link alone.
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
	work, latency := l.Coded*4*float64(r.Values)/w.Speed, float64(exchanges*l.Phases)*l.Latency
	// These are bits.
	ours, wide, narrow := 8*l.Share*float64(r.EncodedBytes), 32*l.StockShare*float64(r.Values), 16*l.StockShare*float64(r.Values)
	sending := func(bits float64) float64 { return bits / float64(l.Rate) }
	breakEven := func(baseline float64) bitrate.Rate {
		if ours >= baseline {
			return 0
		}
		return bitrate.Rate(math.Pow(math.Pow(baseline, p)-math.Pow(ours, p), 1/p) / work)
	}
	return Prediction{
		Seconds:        latency + math.Pow(math.Pow(sending(ours), p)+math.Pow(work, p), 1/p),
		Float32Seconds: latency + sending(wide), Float32BreakEven: breakEven(wide),
		BF16Seconds: latency + sending(narrow), BF16BreakEven: breakEven(narrow),
	}
}
