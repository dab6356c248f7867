package savings

import "github.com/mxcomm/mxcomm/internal/bitrate"

// Link is what an exchange runs on.
type Link struct {
	Rate    bitrate.Rate // that one rank can send to all its peers
	Latency float64      // seconds
	Share   float64      // of a rank's tensor that crosses the link
}

// Speed is how fast a rank runs a codec, in bytes of float32 a second.
type Speed struct{ Encode, Decode float64 }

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
//
// Chunks are pipelined, so the slower of the link and the codec sets the pace.
// A rank's own share goes through the codec, but not over the link.
func (l Link) Predict(r Result, speed Speed, exchanges int) Prediction {
	codec := 4 * float64(r.Values) * (1/speed.Encode + 1/speed.Decode)
	seconds := func(bytes int64, codec float64) float64 {
		return float64(exchanges)*l.Latency + max(8*l.Share*float64(bytes)/float64(l.Rate), codec)
	}
	breakEven := func(baselineBytes int64) bitrate.Rate {
		if r.EncodedBytes >= baselineBytes {
			return 0
		}
		return bitrate.Rate(8 * l.Share * float64(baselineBytes) / codec)
	}
	return Prediction{
		Seconds:        seconds(r.EncodedBytes, codec),
		Float32Seconds: seconds(4*r.Values, 0), Float32BreakEven: breakEven(4 * r.Values),
		BF16Seconds: seconds(2*r.Values, 0), BF16BreakEven: breakEven(2 * r.Values),
	}
}
