package topology

import (
	"errors"
	"fmt"
	"slices"
)

// Merge joins descriptions of parts of a job into a connected whole, with the
// parts' ranks in the order given. A host or device that several parts describe
// appears once, and each codec has the speed of the slowest part. Saved plans
// are left out.
func Merge(parts ...*Job) (*Job, error) {
	if len(parts) == 0 {
		return nil, errors.New("no topology to merge")
	}
	m := merger{hosts: map[[2]string]int{}, devices: map[deviceKey]int{}, links: map[kind]int{}}
	m.job.Kernel, m.job.Codecs = parts[0].Kernel, slices.Clone(parts[0].Codecs)
	for i, part := range parts {
		if err := m.add(part); err != nil {
			return nil, fmt.Errorf("part %d: %w", i, err)
		}
	}
	if err := m.job.Connect(); err != nil {
		return nil, err
	}
	return &m.job, nil
}

type merger struct {
	job     Job
	hosts   map[[2]string]int
	devices map[deviceKey]int
	links   map[kind]int
}

type deviceKey struct {
	host, partition int
	uuid, pci       string
}

func (m *merger) add(part *Job) error {
	if err := part.check(); err != nil {
		return err
	}
	hosts := make([]int, len(part.Hosts))
	for i, h := range part.Hosts {
		hosts[i] = m.addHost(h)
	}
	devices := make([]int, len(part.Devices))
	for i, d := range part.Devices {
		d.Host = hosts[d.Host]
		devices[i] = m.addDevice(d)
	}
	for i, l := range part.Links {
		if err := m.addLink(l, len(part.Ranks)); err != nil {
			return fmt.Errorf("links[%d]: %w", i, err)
		}
	}
	for _, r := range part.Ranks {
		r.Host = hosts[r.Host]
		if r.Device != nil {
			r.Device = new(devices[*r.Device])
		}
		m.job.Ranks = append(m.job.Ranks, r)
	}
	if !slices.EqualFunc(m.job.Codecs, part.Codecs, func(a, b Codec) bool { return a.Name == b.Name }) {
		return errors.New("it lists other codecs than part 0")
	}
	for i, c := range part.Codecs {
		all := &m.job.Codecs[i]
		all.Error, all.Encode, all.Decode = max(all.Error, c.Error), min(all.Encode, c.Encode), min(all.Decode, c.Decode)
	}
	return nil
}

func (m *merger) addHost(h Host) int {
	key := [2]string{h.Name, h.ID}
	index, seen := m.hosts[key]
	if !seen || key == [2]string{} {
		index = len(m.job.Hosts)
		m.hosts[key] = index
		m.job.Hosts = append(m.job.Hosts, h)
	}
	return index
}

func (m *merger) addDevice(d Device) int {
	key := deviceKey{d.Host, d.Partition, d.UUID, d.PCI}
	index, seen := m.devices[key]
	if !seen || d.UUID+d.PCI == "" {
		index = len(m.job.Devices)
		m.devices[key] = index
		m.job.Devices = append(m.job.Devices, d)
	}
	// Schedulers often show each rank its own GPU alone.
	if known := &m.job.Devices[index]; known.Index < 0 {
		known.Index = d.Index
	}
	return index
}

// addLink enters a link of the part whose ranks come next.
func (m *merger) addLink(l Link, ranks int) error {
	pairs := slices.Clone(l.Pairs)
	for i := range pairs {
		for side, text := range pairs[i] {
			spans, _, err := parseRanks(text, ranks)
			if err != nil {
				return err
			}
			for k, s := range spans {
				spans[k] = span{s.first + len(m.job.Ranks), s.last + len(m.job.Ranks)}
			}
			pairs[i][side] = formatRanks(spans)
		}
	}
	index, seen := m.links[l.kind()]
	if !seen {
		index, l.Pairs = len(m.job.Links), nil
		m.links[l.kind()] = index
		m.job.Links = append(m.job.Links, l)
	}
	m.job.Links[index].Pairs = append(m.job.Links[index].Pairs, pairs...)
	return nil
}
