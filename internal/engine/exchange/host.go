package exchange

import (
	"context"
	"sync"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// Host is the Engine of buffers in host memory.
type Host struct{}

var workspaces = sync.Pool{New: func() any { return new([]byte) }}

// Fit implements Engine.
func (Host) Fit(c *plan.Params) {
	c.Link = TransportLink
	c.Link.Apart = true // The kernels work on each message where it lies.
}

// Run implements Engine.
func (Host) Run(c *Call, p *plan.Plan, m *kernels.Memory) error {
	if c.g.shared != nil {
		return c.withSharedMemory(func() error { return c.runInSharedMemory(p, m) })
	}
	workspace := workspaces.Get().(*[]byte)
	defer workspaces.Put(workspace)
	if len(*workspace) < p.Workspace {
		*workspace = make([]byte, p.Workspace)
	}
	return c.overTransport(p, *workspace, func(l *messageLink) error { return l.runOnHost(p, m) })
}

// runInSharedMemory encodes into the cells of the ranks that share memory with this one, and decodes from its own.
func (c *Call) runInSharedMemory(p *plan.Plan, m *kernels.Memory) error {
	workspace, err := c.medium.Workspace(p.Workspace)
	if err != nil {
		return err
	}
	at := raw.Address(workspace)
	script := c.medium.Bind(p, peer.Workspace{Out: at, In: at, InPlace: true})
	c.medium.Memory = m
	return c.overTransport(p, workspace, func(l *messageLink) error { return script.Run(c.medium, l.asOuter()) })
}

// Route implements Engine.
func (Host) Route() string { return "" }

// Kernel implements Engine.
func (Host) Kernel() string {
	name, _ := compress.Kernel() // a kernel that cannot run fails the first encode
	return name
}

// Wait implements Engine.
func (Host) Wait(context.Context) error { return nil }

// Scratch implements Engine.
func (Host) Scratch(values int) (kernels.Buffer, error) {
	return kernels.Float32s(make([]float32, values)), nil
}

// Place implements Engine.
func (Host) Place(r *Residual) (kernels.Buffer, error) {
	err := r.MoveToHost()
	return kernels.Float32s(r.Values), err
}
