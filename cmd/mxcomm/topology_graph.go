package main

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/topology"
)

// printGraph draws the ranks inside their hosts. An edge for every pair would be
// unreadable, so each set of ranks that a link connects meets at one hub.
func (v topologyView) printGraph(w io.Writer) error {
	var g bytes.Buffer
	g.WriteString("graph topology {\n  rankdir=LR\n  node [shape=box, fontname=\"sans-serif\"]\n")
	hosts := make([]bytes.Buffer, len(v.Hosts))
	for i, r := range v.Ranks {
		label := []string{fmt.Sprintf("rank %d", i)}
		if r.Device != nil {
			d := v.Devices[*r.Device]
			label = append(label, deviceLabel(d)+" "+d.Name)
		}
		fmt.Fprintf(&hosts[r.Host], "    r%d [label=%s]\n", i, dotLabel(label...))
	}
	for i, h := range v.Hosts {
		fmt.Fprintf(&g, "  subgraph cluster_%d {\n    label=%s\n%s  }\n", i, dotLabel(h.Name), &hosts[i])
	}
	for link, l := range v.Links {
		label := []string{string(l.Class), linkSpeed(l)}
		if v.noPlan == nil {
			label = append(label, v.plan.Codec(link, math.MaxInt))
		}
		for _, ranks := range connectedRanks(v.Job, link) {
			fmt.Fprintf(&g, "  l%d_%d [shape=ellipse, label=%s]\n", link, ranks[0], dotLabel(label...))
			for _, rank := range ranks {
				if l.Class == topology.OverNetwork { // on the far side of the hosts from their own links
					fmt.Fprintf(&g, "  r%d -- l%d_%d\n", rank, link, ranks[0])
				} else {
					fmt.Fprintf(&g, "  l%d_%d -- r%d\n", link, ranks[0], rank)
				}
			}
		}
	}
	g.WriteString("}\n")
	_, err := g.WriteTo(w)
	return err
}

// connectedRanks returns the sets of ranks that reach each other through one link.
func connectedRanks(job *topology.Job, link int) (sets [][]int) {
	seen := make([]bool, len(job.Ranks))
	for first := range seen {
		if seen[first] {
			continue
		}
		seen[first] = true
		set := []int{first}
		for i := 0; i < len(set); i++ {
			for b := range seen {
				if !seen[b] && job.Between(set[i], b) == link {
					seen[b], set = true, append(set, b)
				}
			}
		}
		if len(set) > 1 {
			slices.Sort(set)
			sets = append(sets, set)
		}
	}
	return sets
}

// Graphviz reads entities even in a quoted string.
var dotEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;")

func dotLabel(lines ...string) string {
	escaped := make([]string, len(lines))
	for i, line := range lines {
		escaped[i] = dotEscaper.Replace(printable(line))
	}
	return `"` + strings.Join(escaped, `\n`) + `"`
}
