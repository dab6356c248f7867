package savings

// Collective is what a job does with a tensor.
type Collective string

// The collectives that can be predicted.
const (
	AllToAll      Collective = "all-to-all"
	AllReduce     Collective = "all-reduce"
	ReduceScatter Collective = "reduce-scatter"
	AllGather     Collective = "all-gather"
)

// Job is a collective, and the ranks that call it.
type Job struct {
	Collective Collective
	Ranks      int // 0 for very many
	PerDomain  int // at least 1
}

// Traffic is the bytes that one rank sends.
type Traffic struct {
	Between int64 `json:"between_bytes"`
	Inside  int64 `json:"inside_bytes"`
	// StockBetween is its share of the float32 that a stock ring, or a plain
	// all-to-all, sends between the same domains.
	StockBetween int64 `json:"stock_between_bytes"`
}

// shard is the part of a tensor that belongs to one rank.
func (j Job) shard() float64 {
	if j.Ranks == 0 {
		return 0
	}
	return 1 / float64(j.Ranks)
}

// Foreign is the part of a tensor that belongs to ranks of other domains.
func (j Job) Foreign() float64 { return 1 - float64(j.PerDomain)*j.shard() }

// Load is what the job asks of a rank. In a reduction, the ranks of a domain
// share one crossing of the tensor, as they do in a ring.
func (j Job) Load() Load {
	local := float64(j.PerDomain)
	phase := Load{Share: j.Foreign() / local, StockShare: (1 - j.shard()) / local, Phases: 1}
	switch j.Collective {
	case AllReduce:
		return Load{Share: 2 * phase.Share, StockShare: 2 * phase.StockShare, Coded: 1/local + 1, Phases: 2}
	case ReduceScatter:
		phase.Coded = 1 / local
	case AllGather:
		phase.Coded = 1 // every rank decodes it all
	default:
		return Plain(j.Foreign())
	}
	return phase
}

// Traffic counts the bytes of one call on r's values.
func (j Job) Traffic(r Result) Traffic {
	load, encoded := j.Load(), float64(r.EncodedBytes)
	// Terms travel inside a domain in the job's type, which is float32 at most.
	terms, neighbours := float64(min(r.RawBytes, 4*r.Values)), float64(j.PerDomain-1)
	part := neighbours / float64(j.PerDomain)
	inside := map[Collective]float64{
		AllToAll: neighbours * j.shard() * encoded, AllReduce: part * (terms + encoded), ReduceScatter: part * terms, AllGather: part * encoded,
	}[j.Collective]
	round := func(bytes float64) int64 { return int64(bytes + 0.5) }
	return Traffic{round(load.Share * encoded), round(inside), round(load.StockShare * 4 * float64(r.Values))}
}
