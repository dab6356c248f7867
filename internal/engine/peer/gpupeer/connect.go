package gpupeer

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Group is the ranks that connect.
type Group struct {
	Rank, Ranks int
	// The ranks of a domain map each other's memory.
	Domains *plan.Domains
	// Share returns every rank's data, in rank order.
	Share func(data []byte) ([][]byte, error)
}

// card is what a rank tells the others. It grows as they connect.
type card struct {
	Host, Process, GPU string
	Window             driver.Handle
	Bells              string
	Error              string
}

var process = rand.Text()

// host is alike in a host's containers, since IPC is all that many hosts have.
func host() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id) + Tuning.Host
}

// Connect maps the memory of this rank's domain, and tests every pair. All ranks
// of the group call it together, and if one cannot, all get its reason.
func Connect(d *gpucodec.Device, g Group) (*Link, error) {
	members := Members(g.Domains, g.Rank, g.Ranks)
	m := meeting{Link: newLink(d, members, slices.Index(members, g.Rank), g.Ranks), share: g.Share}
	m.card = card{Host: host(), Process: process, GPU: m.context.UUID}
	for _, step := range []func() error{func() error { return nil }, m.offer, m.accept, m.selfTest} {
		if err := m.tell(m.context.BesideCapture(step)); err != nil {
			return nil, errors.Join(err, m.context.BesideCapture(m.free))
		}
	}
	return m.Link, nil
}

type meeting struct {
	*Link
	share func([]byte) ([][]byte, error)
	card  card
	// cards are the members', after the last step.
	cards  []card
	fabric bool
}

// tell shares the outcome of a step.
func (m *meeting) tell(outcome error) error {
	if outcome != nil {
		m.card.Error = outcome.Error()
	}
	own, err := json.Marshal(m.card)
	if err != nil {
		return err
	}
	all, err := m.share(own)
	if err != nil {
		return err
	}
	m.cards = nil
	for rank, data := range all {
		var c card
		if err := json.Unmarshal(data, &c); err != nil {
			return fmt.Errorf("rank %d is not connecting peer memory: %w", rank, err)
		}
		if c.Error != "" {
			return fmt.Errorf("peer memory was asked for, and cannot work on rank %d: %s", rank, c.Error)
		}
		if slices.Contains(m.members, rank) {
			m.cards = append(m.cards, c)
		}
	}
	return nil
}

// offer allocates this rank's window.
func (m *meeting) offer() (err error) {
	gpus := map[string]bool{}
	for member, c := range m.cards {
		if member != m.own && c.Process == process {
			return fmt.Errorf("rank %d is in the same process, and each rank needs its own", m.members[member])
		}
		m.fabric, gpus[c.GPU] = m.fabric || c.Host != m.card.Host, true
	}
	if m.card.Window, err = m.allocate(m.fabric); err != nil {
		return err
	}
	if m.own == 0 && len(gpus) < len(m.members) && !m.fabric && m.context.Platform == driver.CUDA && !Tuning.Spin {
		m.bells, m.card.Bells, err = newBells(m.context, len(m.members))
	}
	return err
}

// accept maps the other members' windows.
func (m *meeting) accept() (err error) {
	for member, c := range m.cards {
		if member == m.own {
			continue
		}
		if m.memory[member], err = m.context.Import(c.Window, m.size(), m.fabric); err != nil {
			if !m.fabric {
				err = fmt.Errorf("%w; the two GPUs need a direct link, and each process must see both, in one container", err)
			}
			return fmt.Errorf("its %s cannot map the memory of rank %d on %s: %w", m.card.GPU, m.members[member], c.GPU, err)
		}
	}
	if address := m.cards[0].Bells; address != "" && m.own != 0 {
		if m.bells, err = openBells(m.context, len(m.members), m.own, address); err != nil {
			return fmt.Errorf("ranks that share a GPU must share host memory too: %w", err)
		}
	}
	return m.start(func(member int) (control, window uintptr) {
		return m.memory[member].Addr, m.memory[member].Addr + controlBytes
	})
}
