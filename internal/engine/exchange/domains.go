package exchange

import (
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Domains returns those of a route, as an Engine names it.
func (g *Group) Domains(route string) *plan.Domains {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.domains[route]
}

// SetDomains gives a route its domains, which are the same on all ranks.
func (g *Group) SetDomains(route string, domains *plan.Domains) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.domains[route] = domains
}

// FindDomains sets the domains that find returns. That may make calls on the
// group, which leave no trace in its counts or in the numbers of later calls. All
// ranks call it together, with no other call running.
func (g *Group) FindDomains(route string, find func() (*plan.Domains, error)) error {
	before, seq := g.Counts(), g.seq
	domains, err := find()
	if err != nil {
		return g.Abort("finding the domains", err)
	}
	g.SetDomains(route, domains)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.seq = seq
	g.restore(before)
	return nil
}

// restore takes the counts back to what they were. The caller holds g.mu.
func (g *Group) restore(before Counts) {
	g.counts = before
	g.counts.WireBytes -= g.link.WireBytes()
}
