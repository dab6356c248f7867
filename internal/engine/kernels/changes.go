package kernels

import (
	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// changesOnHost carries out an op of the codec delta.
func (m *Memory) changesOnHost(work *plan.Changes, workspace []byte) error {
	if _, err := kernel.Name(); err != nil { // A kernel that was asked for and cannot run is never replaced.
		return err
	}
	dtype := m.Dst.DType
	at := func(p plan.Place, bytes int) []byte {
		return [...][]byte{plan.InWorkspace: workspace, plan.InSource: m.Src.host, plan.InDestination: m.Dst.host}[p.Area][p.At:][:bytes]
	}
	memoryOf := func(part *plan.Change, room plan.Span) (values, base, message []byte) {
		address, count := m.Bases.Base(part)
		return at(part.Values, part.Count*dtype.Size()), raw.At(address, count*dtype.Size()), workspace[room.At:][:room.Bytes]
	}
	for i := range work.Encodes {
		part := &work.Encodes[i]
		values, base, message := memoryOf(part, part.Message)
		m.Bases.Count(part, delta.Encode(message, values, base, dtype))
	}
	for i := 0; work.Ends && i < len(work.Arrivals); i++ {
		values, base, message := memoryOf(&work.Arrivals[i], m.Bases.Arrival(work, i))
		if err := delta.Decode(values, base, message, dtype); err != nil {
			return &bases.DecodeError{Rank: work.Arrivals[i].Rank, Cause: err}
		}
	}
	for _, c := range work.Copies {
		if to, from := at(c.To, c.Bytes), at(c.From, c.Bytes); &to[0] != &from[0] {
			copy(to, from)
		}
	}
	return nil
}
