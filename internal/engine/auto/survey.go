package auto

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// Survey describes the running job as e's buffers see it, with the speed of its
// codecs and links. All ranks call it together, and get the same answer.
func Survey(ctx context.Context, g *exchange.Group, e exchange.Engine) (*topology.Job, error) {
	codecs, err := survey.Codecs()
	if err != nil {
		return nil, err
	}
	if err := g.Barrier(ctx, "timing the codecs"); err != nil {
		return nil, err
	}
	if err := timeCodecs(ctx, e, codecs); err != nil {
		return nil, err
	}
	job, err := describe(ctx, g, e, codecs)
	if err != nil {
		return nil, err
	}
	for i := range job.Links {
		// A NIC's speed is only a ceiling: shapers, switches and TCP take their part.
		if l := job.Links[i]; l.Bandwidth == 0 || l.Class == topology.OverNetwork {
			if err := measure(ctx, g, e, job, i); err != nil {
				return nil, err
			}
		}
	}
	return job, nil
}

// describe shares each rank's part, and merges them.
func describe(ctx context.Context, g *exchange.Group, e exchange.Engine, codecs []topology.Codec) (*topology.Job, error) {
	part, err := survey.Host()
	if err != nil {
		return nil, err
	}
	part.Codecs = codecs
	if err := place(part, e); err != nil {
		return nil, err
	}
	data, err := json.Marshal(part)
	if err != nil {
		return nil, err
	}
	all, err := g.Share(ctx, data)
	if err != nil {
		return nil, err
	}
	parts := make([]*topology.Job, len(all))
	for rank, data := range all {
		parts[rank] = new(topology.Job)
		if err := json.Unmarshal(data, parts[rank]); err != nil {
			return nil, fmt.Errorf("the topology of rank %d: %w", rank, err)
		}
		if n := len(parts[rank].Ranks); n != 1 {
			return nil, fmt.Errorf("the topology of rank %d has %d ranks", rank, n)
		}
	}
	return topology.Merge(parts...)
}

const (
	// A timed exchange grows until it lasts longEnough, which a shaper's burst
	// cannot flatter, or until a rank sends mostValues.
	longEnough               = 100 * time.Millisecond
	fewestValues, mostValues = 64 << 10, 8 << 20
)

// measure times float32 exchanges over one link, among all its pairs at once.
func measure(ctx context.Context, g *exchange.Group, e exchange.Engine, job *topology.Job, link int) error {
	l := &job.Links[link]
	memory, err := e.Scratch(2 * mostValues)
	if err != nil {
		return err
	}
	fastest := func(tries, valuesPerPeer int) (time.Duration, error) {
		splits, total := make([]int, len(job.Ranks)), 0
		for peer := range splits {
			if job.Between(g.Link().Rank(), peer) == link {
				splits[peer], total = valuesPerPeer, total+valuesPerPeer
			}
		}
		best := time.Duration(math.MaxInt64)
		for range tries {
			took, err := timeExchange(ctx, g, e, memory.Slice(mostValues, total), memory.Slice(0, total), splits)
			if err != nil {
				return 0, err
			}
			best = min(best, took)
		}
		return best, nil
	}
	latency, err := fastest(16, 1)
	if err != nil {
		return err
	}
	most := mostValues / l.Peers
	values := max(1, fewestValues/l.Peers)
	for {
		took, err := fastest(2, values)
		if err != nil {
			return err
		}
		if took >= latency+longEnough || values == most {
			l.Bandwidth = survey.Round(4 * float64(values*l.Peers) / max(took-latency, took/2).Seconds())
			l.Latency, l.PerPair, l.Measured = survey.Round(latency.Seconds()), false, true
			return nil
		}
		values = min(most, int(float64(values)*min(16, max(2, 1.25*longEnough.Seconds()/took.Seconds()))))
	}
}

// timeExchange returns the time of the slowest rank.
func timeExchange(ctx context.Context, g *exchange.Group, e exchange.Engine, dst, src exchange.Buffer, splits []int) (time.Duration, error) {
	start := time.Now()
	if err := g.AllToAll(ctx, e, dst, src, exchange.Splits{Send: splits, Recv: splits}, exchange.Settings{Codec: "none"}); err != nil {
		return 0, err
	}
	if err := e.Wait(ctx); err != nil {
		return 0, err
	}
	all, err := g.Share(ctx, binary.LittleEndian.AppendUint64(nil, uint64(time.Since(start))))
	slowest := time.Duration(2) // so that half of it is a time too
	for rank, data := range all {
		if len(data) != 8 {
			return 0, fmt.Errorf("rank %d sent a time of %d bytes", rank, len(data))
		}
		slowest = max(slowest, time.Duration(binary.LittleEndian.Uint64(data)))
	}
	return slowest, err
}
