package topology

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A Codec is a candidate for a plan.
type Codec struct {
	Name          string  `json:"name"`
	BytesPerValue float64 `json:"bytes_per_value"`
	// Error is the norm of the error over the norm of the signal, on Gaussian
	// values.
	Error float64 `json:"error"`
	// Encode and Decode are one rank's speeds, in bytes of float32 a second.
	Encode float64 `json:"encode"`
	Decode float64 `json:"decode"`
}

// A Plan names a codec for each link and message size.
type Plan struct {
	// MaxError is the limit on [Codec.Error] that the plan keeps.
	MaxError float64 `json:"max_error"`
	// Choices is sorted by link, then by size.
	Choices []Choice `json:"choices"`
}

// A Choice holds from its size up to that of the link's next choice.
type Choice struct {
	// Link is an index into the job's Links.
	Link int `json:"link"`
	// MinValues is the size of the message between one pair.
	MinValues int    `json:"min_values"`
	Codec     string `json:"codec"`
	Reason    string `json:"reason,omitempty"`
}

const (
	// A codec is about as fast as the fastest within this share of its time.
	tolerance = 0.03
	// Stands in where a link's latency was not measured: about what NCCL takes
	// to launch and finish an exchange.
	assumedLatency = 20e-6
	// Choices are made for each power of two up to here.
	largestMessage = 1 << 30
)

// Plan returns the job's saved plan for this error limit, or else makes one:
// for each link and size, the most precise codec within the limit whose
// predicted time is within 3% of the best.
func (j *Job) Plan(maxError float64) (Plan, error) {
	if !(maxError >= 0 && maxError <= 1) {
		return Plan{}, fmt.Errorf("the error limit is %g; it must be from 0 to 1", maxError)
	}
	for _, saved := range j.Plans {
		if saved.MaxError == maxError {
			return saved, nil
		}
	}
	plan := Plan{MaxError: maxError, Choices: []Choice{}}
	if len(j.Links) == 0 {
		return plan, nil
	}
	if _, err := j.Slowest(); err != nil {
		return Plan{}, err
	}
	if len(j.Codecs) == 0 || slices.ContainsFunc(j.Codecs, func(c Codec) bool { return c.Encode == 0 || c.Decode == 0 }) {
		return Plan{}, errors.New("the speed of the codecs is unknown")
	}
	allowed := slices.DeleteFunc(slices.Clone(j.Codecs), func(c Codec) bool { return c.Error > maxError })
	if len(allowed) == 0 {
		return Plan{}, fmt.Errorf("no codec keeps the error limit of %g", maxError)
	}
	slices.SortStableFunc(allowed, func(a, b Codec) int { return cmp.Compare(a.Error, b.Error) })
	for i, l := range j.Links {
		plan.Choices = append(plan.Choices, l.choices(i, allowed)...)
	}
	return plan, nil
}

// choices plans one link. allowed is sorted, most precise first.
func (l Link) choices(index int, allowed []Codec) []Choice {
	var choices []Choice
	times := make([]float64, len(allowed))
	last := -1
	for top := 2; top <= largestMessage; top *= 2 {
		// The top of each range of sizes decides, since the gap to the fastest
		// is widest there.
		for i, c := range allowed {
			times[i] = l.seconds(c, top)
		}
		best := slices.Min(times)
		pick := slices.IndexFunc(times, func(t float64) bool { return t <= best*(1+tolerance) })
		if pick == last {
			continue
		}
		choice := Choice{Link: index, Codec: allowed[pick].Name, Reason: explain(allowed, times, pick, top)}
		if last >= 0 {
			choice.MinValues = top / 2
		}
		choices, last = append(choices, choice), pick
	}
	return choices
}

// seconds predicts an exchange of this many values with each peer on the link.
// Encoding, sending and decoding add up: on a fast link they compete for the
// same cores or memory, and on a slow one sending dwarfs the rest.
func (l Link) seconds(c Codec, values int) float64 {
	perValue := 4/c.Encode + c.BytesPerValue/l.RankBandwidth() + 4/c.Decode
	// The conversion forbids a fused multiply-add, with which an arm64 rank
	// could round its way to another choice.
	return cmp.Or(l.Latency, assumedLatency) + float64(float64(l.Peers)*float64(values)*perValue)
}

func explain(allowed []Codec, times []float64, pick, values int) string {
	fastest := slices.Index(times, slices.Min(times))
	if pick == 0 && fastest == 0 {
		return "the most precise, and the fastest"
	}
	var reasons []string
	if pick == fastest {
		reasons = append(reasons, "the fastest")
	} else {
		reasons = append(reasons, fmt.Sprintf("within %.0f%% of the fastest, %s", 100*tolerance, allowed[fastest].Name))
	}
	if pick > 0 {
		rival := slices.Index(times, slices.Min(times[:pick]))
		reasons = append(reasons, fmt.Sprintf("at %d values the more precise %s takes %.0f%% longer than the fastest",
			values, allowed[rival].Name, 100*(times[rival]/times[fastest]-1)))
	}
	return strings.Join(reasons, "; ")
}

// Codec returns the codec for a message of this many values on the link with
// this index. Link -1, from a rank to itself, is a copy: "none".
func (p Plan) Codec(link, values int) string {
	at, exact := slices.BinarySearchFunc(p.Choices, Choice{Link: link, MinValues: values}, compareChoices)
	if !exact {
		at--
	}
	if at < 0 {
		return "none"
	}
	return p.Choices[at].Codec
}

func compareChoices(a, b Choice) int {
	return cmp.Or(cmp.Compare(a.Link, b.Link), cmp.Compare(a.MinValues, b.MinValues))
}

const maxCodecs = 64

func (j *Job) checkCodecs() error {
	if len(j.Codecs) > maxCodecs {
		return fmt.Errorf("a topology lists at most %d codecs", maxCodecs)
	}
	for i, c := range j.Codecs {
		if c.Name == "" || !(c.BytesPerValue > 0 && c.BytesPerValue <= 8 && c.Error >= 0) || !isRate(c.Encode) || !isRate(c.Decode) {
			return fmt.Errorf("codecs[%d] needs a name, up to 8 bytes a value, and an error and speeds that are not negative", i)
		}
	}
	return nil
}

// checkPlan holds a saved plan, which may have been edited, to its own limit
// and to the job's links.
func (j *Job) checkPlan(p Plan) error {
	covered := 0
	for i, c := range p.Choices {
		at := slices.IndexFunc(j.Codecs, func(known Codec) bool { return known.Name == c.Codec })
		switch {
		case c.Link < 0 || c.Link >= len(j.Links):
			return fmt.Errorf("choices[%d] is for link %d, but there are %d links", i, c.Link, len(j.Links))
		case c.MinValues < 0 || i > 0 && compareChoices(p.Choices[i-1], c) >= 0:
			return fmt.Errorf("choices[%d] is out of order: sort by link, then by min_values from 0", i)
		case at < 0:
			return fmt.Errorf("choices[%d] names %q, which is not among the codecs", i, c.Codec)
		case j.Codecs[at].Error > p.MaxError:
			return fmt.Errorf("choices[%d] names %s, whose error of %g is over max_error, %g", i, c.Codec, j.Codecs[at].Error, p.MaxError)
		case c.MinValues == 0:
			covered++
		}
	}
	if covered != len(j.Links) {
		return fmt.Errorf("each of the %d links needs a choice with min_values 0, and %d have one", len(j.Links), covered)
	}
	return nil
}
