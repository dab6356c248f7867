package exchange

import (
	"context"
	"errors"
	"strings"

	"github.com/mxcomm/mxcomm/compress"
)

// Policy chooses the codec of each piece. With to = -1 it gives the one codec of
// pieces that are summed or sent to all, whoever sends them. It answers alike on
// every rank, and policies that print alike choose alike.
type Policy interface {
	Codec(from, to, rows, cols int) compress.Codec
	String() string
}

// Resolver turns a name that depends on the job, in lower case, into a
// policy for e's buffers. All ranks run it together. It may make calls on the
// group, which Counts leaves out.
type Resolver func(ctx context.Context, e Engine, name string) (Policy, error)

// SetResolver installs r for the names that start with auto or fp8.
func (g *Group) SetResolver(r Resolver) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.resolver = r
}

// Fixed is the policy of one codec for every piece.
type Fixed compress.Codec

// Codec implements Policy.
func (f Fixed) Codec(_, _, _, _ int) compress.Codec { return compress.Codec(f) }

func (f Fixed) String() string { return compress.Codec(f).String() }

// CheckName reports a codec name that no job could resolve.
func CheckName(name string) error {
	if isAuto(name) {
		return nil
	}
	_, err := compress.Parse(name)
	return err
}

// ByJob reports whether a name goes to the Resolver, which takes time at first use.
func ByJob(name string) bool { return isAuto(name) || strings.HasPrefix(normalize(name), "fp8") }

func isAuto(name string) bool {
	format, _, _ := strings.Cut(name, ":")
	return normalize(format) == "auto"
}

func normalize(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

type policyKey struct{ name, kernel, route string }

// Policy resolves a codec name, once for each kind of engine.
func (g *Group) Policy(ctx context.Context, e Engine, name string) (Policy, error) {
	name = normalize(name)
	key := policyKey{name, e.Kernel(), e.Route()}
	g.mu.Lock()
	policy, resolver := g.policies[key], g.resolver
	g.mu.Unlock()
	if policy != nil {
		return policy, nil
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
func (g *Group) Resolved(name, kernel string) Policy {
	g.mu.Lock()
	defer g.mu.Unlock()
	for key, policy := range g.policies {
		if key.name == normalize(name) && key.kernel == kernel {
			return policy
		}
	}
	return nil
}

func (g *Group) resolve(ctx context.Context, e Engine, name string, resolver Resolver) (Policy, error) {
	switch {
	case resolver != nil && ByJob(name):
		return g.ask(ctx, e, name, resolver)
	case isAuto(name):
		return nil, errors.New("the codec auto needs the job's topology: make the group with mxcomm.Join")
	}
	codec, err := compress.Parse(name)
	return Fixed(codec), err
}

// ask runs the resolver between two barriers. The first names both codecs to
// ranks that disagree, and each makes the count of wire bytes complete.
func (g *Group) ask(ctx context.Context, e Engine, name string, resolver Resolver) (Policy, error) {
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
	g.counts = before
	g.counts.WireBytes -= g.link.WireBytes()
	return policy, err
}
