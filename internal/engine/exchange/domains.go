package exchange

import (
	"context"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// A Locator finds the domains of an engine's route. All ranks run it together. It
// may make calls on the group.
type Locator func(ctx context.Context, e Engine) (*plan.Domains, error)

// SetLocator installs l for Locate.
func (g *Group) SetLocator(l Locator) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.locator = l
}

// SetDomains sets the domains of every route that has not been located. All ranks must give the same.
func (g *Group) SetDomains(domains *plan.Domains) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.domains[""] = domains
}

// Domains returns the domains of a route, which is named as by Engine.Route.
func (g *Group) Domains(route string) *plan.Domains {
	g.mu.Lock()
	defer g.mu.Unlock()
	if domains, located := g.domains[route]; located {
		return domains
	}
	return g.domains[""]
}

// Locate runs the locator, if there is one. All ranks call it together, with no other call running.
// A GPU route is located only once, because its communicators follow the domains that were found.
func (g *Group) Locate(ctx context.Context, e Engine) error {
	g.mu.Lock()
	locator := g.locator
	_, located := g.domains[e.Route()]
	g.mu.Unlock()
	if locator == nil || located && e.Route() != "" {
		return nil
	}
	return g.Uncounted("finding the domains", func() error {
		domains, err := locator(ctx, e)
		if err == nil {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.domains[e.Route()] = domains
		}
		return err
	})
}

// Uncounted runs f, whose calls change neither the counts nor the numbers of later calls.
func (g *Group) Uncounted(what string, f func() error) error {
	before, seq := g.Counts(), g.seq
	if err := f(); err != nil {
		return g.Abort(what, err)
	}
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
