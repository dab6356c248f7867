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
	// WireBytes were written to the data sockets, framing included, or handed to
	// NCCL. They are complete once peers have received them, as after a Barrier.
	WireBytes int64
	// Time was spent in those calls, waiting included.
	Time time.Duration
	// Kernel ran the last of them, such as "avx2" or "cuda sm_90".
	Kernel string
}

// Stats returns the totals so far.
func (g *Group) Stats() Stats {
	s := Stats(g.core().Counts())
	s.Kernel = cmp.Or(s.Kernel, exchange.Host{}.Kernel())
	return s
}

func (s Stats) String() string {
	text := fmt.Sprintf("%d calls in %v on %s", s.Calls, s.Time.Round(time.Microsecond), s.Kernel)
	if s.RawBytes == 0 || s.WireBytes == 0 {
		return text + "; no values sent to other ranks"
	}
	ratio := float64(s.RawBytes) / float64(s.WireBytes)
	return fmt.Sprintf("%s; sent %s for %s of float32: %.2f times fewer bytes, %.2f times fewer than bf16",
		text, humanize.IBytes(uint64(s.WireBytes)), humanize.IBytes(uint64(s.RawBytes)), ratio, ratio/2)
}
