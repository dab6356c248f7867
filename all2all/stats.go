package all2all

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// Stats are this rank's totals since it joined. Bytes count what it sent to
// other ranks.
type Stats struct {
	// Calls counts finished exchanges of tensors; an all-reduce is two.
	Calls int64
	// RawBytes is what float32 would have taken. For bfloat16, halve it.
	RawBytes int64
	// EncodedBytes is what the codecs made of that.
	EncodedBytes int64
	// WireBytes were written to the data sockets or to peers' memory, framing included,
	// or handed to NCCL. They are complete once peers have received them, as after a Barrier.
	WireBytes int64
	// Time was spent in those calls, waiting included.
	Time time.Duration
	// Kernel ran the last of them, such as "avx2" or "cuda sm_90".
	Kernel string
	// BetweenBytes is the part of EncodedBytes that went to other domains. The rest
	// stayed inside this rank's.
	BetweenBytes int64
	// StockBetweenBytes is this rank's share of what float32 would have taken between
	// the same domains: in a ring for the reductions, and directly for all-to-all.
	StockBetweenBytes int64
	// Route is the way that the last call's bytes took: "shared memory", "network",
	// "shared memory and network", or a GPU's own, such as "NCCL". A group of one has none.
	Route string
	// UncachedBytes were sent whole under the codec delta, because they had no base: the
	// cache had no room, or the tensor had not come before. They count in the tensor's own type.
	UncachedBytes int64
}

// Stats returns the totals so far.
func (g *Group) Stats() Stats {
	s := Stats(g.core().Counts())
	s.Kernel = cmp.Or(s.Kernel, exchange.Host{}.Kernel())
	s.Route = cmp.Or(s.Route, g.core().Route())
	return s
}

func (s Stats) String() string {
	text := fmt.Sprintf("%d calls in %v on %s", s.Calls, s.Time.Round(time.Microsecond), s.Kernel)
	if s.Route != "" {
		text += ", over " + s.Route
	}
	if s.RawBytes == 0 || s.WireBytes == 0 {
		return text + "; no values sent to other ranks"
	}
	if s.BetweenBytes > 0 && s.BetweenBytes < s.EncodedBytes {
		ratio := float64(s.StockBetweenBytes) / float64(s.BetweenBytes)
		return fmt.Sprintf("%s; sent %s inside the domain, and %s between domains for %s of float32: %.2f times fewer bytes, %.2f times fewer than bf16",
			text, size(s.EncodedBytes-s.BetweenBytes), size(s.BetweenBytes), size(s.StockBetweenBytes), ratio, ratio/2)
	}
	ratio := float64(s.RawBytes) / float64(s.WireBytes)
	return fmt.Sprintf("%s; sent %s for %s of float32: %.2f times fewer bytes, %.2f times fewer than bf16",
		text, size(s.WireBytes), size(s.RawBytes), ratio, ratio/2)
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
