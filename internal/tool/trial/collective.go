package trial

import (
	"fmt"
	"slices"
	"strings"
)

// Collective is what a step calls. It is the value of a flag.
type Collective int

// A step of Pooled has a forward and a backward pass; the others have one call.
const (
	Pooled Collective = iota
	AllReduce
	ReduceScatter
	AllGather
)

var collectiveNames = []string{"pooled", "all-reduce", "reduce-scatter", "all-gather"}

func (c Collective) String() string { return collectiveNames[c] }

// Type names the flag's value in help.
func (Collective) Type() string { return "name" }

// Set takes a name, also as PyTorch spells it.
func (c *Collective) Set(text string) error {
	i := slices.Index(collectiveNames, strings.ReplaceAll(strings.ToLower(strings.TrimSpace(text)), "_", "-"))
	if i < 0 {
		return fmt.Errorf("want one of %s", strings.Join(collectiveNames, ", "))
	}
	*c = Collective(i)
	return nil
}

// Calls is the number of calls in a step.
func (c Collective) Calls() int {
	if c == Pooled {
		return 2
	}
	return 1
}

// Phases is how often a call sends, and rounds, the tensor.
func (c Collective) Phases() int {
	if c == AllReduce {
		return 2
	}
	return 1
}
