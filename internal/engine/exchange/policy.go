package exchange

import (
	"context"
	"errors"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Resolver turns a name that depends on the job, in lower case, into a
// policy for e's buffers. All ranks run it together. It may make calls on the
// group, which Counts leaves out.
type Resolver func(ctx context.Context, e Engine, name string) (plan.Policy, error)

// SetResolver installs r for the names that start with auto or fp8.
func (g *Group) SetResolver(r Resolver) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.resolver = r
}

type policyKey struct{ name, kernel, route string }

// Policy resolves a codec name, once for each kind of engine. A mistyped name
// leaves the group working, since nothing has been sent.
func (g *Group) Policy(ctx context.Context, e Engine, name string) (plan.Policy, error) {
	name = plan.Normalize(name)
	key := policyKey{name, e.Kernel(), e.Route()}
	g.mu.Lock()
	policy, resolver := g.policies[key], g.resolver
	g.mu.Unlock()
	if policy != nil {
		return policy, nil
	}
	if err := plan.CheckName(name); err != nil {
		return nil, err
	}
	policy, err := g.resolve(ctx, e, name, resolver)
	if err != nil {
		return nil, g.Abort("choosing a codec", err)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.policies[key] = policy
	return policy, nil
}

// Resolved returns the policy that earlier calls used for a name, or nil.
func (g *Group) Resolved(name, kernel string) plan.Policy {
	g.mu.Lock()
	defer g.mu.Unlock()
	for key, policy := range g.policies {
		if key.name == plan.Normalize(name) && key.kernel == kernel {
			return policy
		}
	}
	return nil
}

func (g *Group) resolve(ctx context.Context, e Engine, name string, resolver Resolver) (plan.Policy, error) {
	switch {
	case resolver != nil && plan.ByJob(name):
		return g.runResolver(ctx, e, name, resolver)
	case plan.IsAuto(name):
		return nil, errors.New("the codec auto needs the job's topology: make the group with mxcomm.Join")
	}
	codec, err := format.Parse(name)
	return plan.Fixed(codec), err
}

// runResolver runs the resolver between two barriers. If the ranks name different codecs, the
// first gives an error that quotes both. Each also brings the count of wire bytes up to date.
func (g *Group) runResolver(ctx context.Context, e Engine, name string, resolver Resolver) (plan.Policy, error) {
	if err := g.Barrier(ctx, "choosing codec "+name); err != nil {
		return nil, err
	}
	before := g.Counts()
	policy, err := resolver(ctx, e, name)
	if err == nil {
		err = g.Barrier(ctx, "choosing codec "+name)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.restore(before)
	return policy, err
}
