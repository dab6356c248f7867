package gpupeer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

const (
	// probeBytes is not a whole number of words, so that narrow stores are tested too.
	probeBytes = 4099
	// Each slot gets two probes, since the second reveals a cache that has kept the first.
	probes = 8
)

// selfTest sends each peer bytes that only this pair could produce, in every
// slot, and checks those that arrive.
func (l *Link) selfTest() error {
	if len(l.members) == 1 {
		return nil
	}
	size := min(probeBytes, l.Cell)
	half := probes * len(l.members) * size
	sent, expected, p := make([]byte, half), make([]byte, half), new(plan.Plan)
	for probe := range probes {
		round := &plan.Round{Chunk: probe}
		for _, m := range l.toAll(0, 0) {
			at := (probe*len(l.members) + m.Member) * size
			fillProbe(sent[at:][:size], probe, l.own, m.Member)
			fillProbe(expected[at:][:size], probe, m.Member, l.own)
			message := plan.Message{Peer: m.Peer, Span: plan.Span{At: at, Bytes: size}}
			round.Send, round.Recv = append(round.Send, message), append(round.Recv, message)
		}
		p.Steps = append(p.Steps, plan.Step{Start: round}, plan.Step{Await: round})
	}
	arrived, err := l.probe(p, sent)
	if err != nil {
		return fmt.Errorf("the self-test failed: %w", err)
	}
	for at := 0; at < half; at += size {
		if member := at / size % len(l.members); !bytes.Equal(arrived[at:][:size], expected[at:][:size]) {
			return fmt.Errorf("the self-test failed: the bytes that rank %d wrote did not arrive unchanged", l.members[member])
		}
	}
	return nil
}

func fillProbe(data []byte, probe, from, to int) {
	_, _ = rand.NewChaCha8([32]byte{byte(probe), byte(from), byte(to)}).Read(data) // It cannot fail.
}

// probe runs a plan's rounds on the bytes in sent, and returns the bytes that arrived.
func (l *Link) probe(p *plan.Plan, sent []byte) (_ []byte, err error) {
	both := append(sent, make([]byte, len(sent))...)
	out, err := l.context.Alloc(len(both))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, l.context.Free(out)) }()
	if err := l.context.Upload(l.stream, out, both); err != nil {
		return nil, err
	}
	m := l.Begin(Params{Stream: l.stream, Memory: new(kernels.Memory), Timeout: Tuning.SelfTest})
	script := l.Bind(p, peer.Workspace{Out: out, In: out + uintptr(len(sent))})
	err = cmp.Or(m.Enqueue(script, nil, 0), l.context.Synchronize(l.stream), l.Err())
	if err == nil {
		err = errors.Join(l.context.Download(l.stream, both, out), l.context.Synchronize(l.stream))
	}
	return both[len(sent):], err
}
