package auto

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// Survey describes the running job, with the speed of its codecs and links. All
// ranks call it together, and get the same answer.
func Survey(ctx context.Context, r Ranks) (*topology.Job, error) {
	codecs, err := survey.Codecs()
	// Ranks that share a host time their codecs at once, as they will use them.
	if _, err := r.Share(ctx, nil, err); err != nil {
		return nil, err
	}
	job, err := describe(ctx, r, codecs)
	if err != nil {
		return nil, err
	}
	for i := range job.Links {
		// A NIC's speed is only a ceiling: shapers, switches and TCP take their part.
		if l := job.Links[i]; l.Bandwidth == 0 || l.Class == topology.OverNetwork {
			if err := measure(ctx, r, job, i); err != nil {
				return nil, err
			}
		}
	}
	return job, nil
}

// ownPart returns this rank's part of the job in JSON, with the speeds of the codecs, if any.
func ownPart(ctx context.Context, r Ranks, codecs []topology.Codec) ([]byte, error) {
	if codecs != nil {
		if err := r.TimeCodecs(ctx, codecs); err != nil {
			return nil, err
		}
	}
	part, err := r.Describe()
	if err != nil {
		return nil, err
	}
	part.Codecs = codecs
	return json.Marshal(part)
}

// describe shares each rank's part, and merges them.
func describe(ctx context.Context, r Ranks, codecs []topology.Codec) (*topology.Job, error) {
	data, err := ownPart(ctx, r, codecs)
	all, err := r.Share(ctx, data, err)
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
	// A timed exchange grows until it lasts longEnough, which a shaper's burst cannot flatter.
	longEnough   = 100 * time.Millisecond
	fewestValues = 64 << 10
	// MostValues bounds what a rank sends in one.
	MostValues = 8 << 20
)

// measure times float32 exchanges over one link, among all its pairs at once.
func measure(ctx context.Context, r Ranks, job *topology.Job, link int) error {
	l := &job.Links[link]
	fastest := func(tries, valuesPerPeer int) (time.Duration, error) {
		splits := make([]int, len(job.Ranks))
		for peer := range splits {
			if job.Between(r.Rank(), peer) == link {
				splits[peer] = valuesPerPeer
			}
		}
		best := time.Duration(math.MaxInt64)
		for range tries {
			took, err := timeExchange(ctx, r, splits)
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
	most := MostValues / l.Peers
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
func timeExchange(ctx context.Context, r Ranks, splits []int) (time.Duration, error) {
	start := time.Now()
	if err := r.Exchange(ctx, splits); err != nil {
		return 0, err
	}
	all, err := r.Share(ctx, binary.LittleEndian.AppendUint64(nil, uint64(time.Since(start))), nil)
	slowest := time.Duration(2) // so that half of it is a time too
	for rank, data := range all {
		if len(data) != 8 {
			return 0, fmt.Errorf("rank %d sent a time of %d bytes", rank, len(data))
		}
		slowest = max(slowest, time.Duration(binary.LittleEndian.Uint64(data)))
	}
	return slowest, err
}
