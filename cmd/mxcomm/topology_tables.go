package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/topology"
)

// A topologyView is a job and the plan to show for it.
type topologyView struct {
	*topology.Job
	plan   topology.Plan
	saved  bool  // the plan comes from the file
	noPlan error // why there is none
}

// Past this many ranks, the matrix is wider than a terminal.
const maxMatrixRanks = 32

func (v topologyView) printTables(w io.Writer) error {
	for i, section := range []func(*bytes.Buffer){v.hosts, v.probes, v.nics, v.devices, v.links, v.matrix, v.codecs, v.choices} {
		var text bytes.Buffer
		if i > 0 {
			text.WriteString("\n")
		}
		if section(&text); text.Len() <= 1 {
			continue
		}
		if err := printTable(w, func(table *bytes.Buffer) { *table = text }); err != nil {
			return err
		}
	}
	return nil
}

// tableRow writes cells, which may come from a file, so that none can break the
// table or steer the terminal.
func tableRow(table *bytes.Buffer, cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(cmp.Or(fmt.Sprint(cell), "-"))
	}
	table.WriteString(strings.Join(texts, "\t") + "\n")
}

func (v topologyView) hosts(t *bytes.Buffer) {
	ranks := make([]int, len(v.Hosts))
	for _, r := range v.Ranks {
		ranks[r.Host]++
	}
	tableRow(t, "HOST", "NAME", "RANKS", "CPU KERNEL")
	for i, h := range v.Hosts {
		tableRow(t, i, h.Name, ranks[i], h.Kernel)
	}
}

// probes prints each outcome once, however many hosts share it.
func (v topologyView) probes(t *bytes.Buffer) {
	var outcomes []topology.Probe
	hosts := map[topology.Probe][]string{}
	for i, h := range v.Hosts {
		for _, p := range h.Probes {
			if hosts[p] == nil {
				outcomes = append(outcomes, p)
			}
			hosts[p] = append(hosts[p], strconv.Itoa(i))
		}
	}
	for i, p := range outcomes {
		if i == 0 {
			tableRow(t, "PROBE", "HOSTS", "STATE", "DETAIL")
		}
		where := strings.Join(hosts[p], ",")
		if len(hosts[p]) == len(v.Hosts) {
			where = "all"
		}
		tableRow(t, p.Name, where, p.State, p.Detail)
	}
}

func (v topologyView) nics(t *bytes.Buffer) {
	if slices.ContainsFunc(v.Hosts, func(h topology.Host) bool { return len(h.NICs) > 0 }) {
		tableRow(t, "NIC", "HOST", "SPEED", "RDMA", "PCI", "NUMA")
	}
	for i, h := range v.Hosts {
		for _, nic := range h.NICs {
			speed := "unknown"
			if nic.Bandwidth > 0 {
				speed = bitrate.Rate(8 * nic.Bandwidth).String()
			}
			tableRow(t, nic.Name, i, speed, textIf(nic.RDMA, "yes"), nic.PCI, numaText(nic.NUMA))
		}
	}
}

func textIf(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func numaText(node *int) string {
	if node == nil {
		return ""
	}
	return strconv.Itoa(*node)
}

func (v topologyView) devices(t *bytes.Buffer) {
	if len(v.Devices) == 0 {
		t.WriteString("No GPU.\n")
		return
	}
	ranks := v.ranksByDevice()
	tableRow(t, "DEVICE", "HOST", "RANK", "NAME", "ARCH", "MEMORY", "PCI", "PCIE", "NUMA", "FEATURES")
	for i, d := range v.Devices {
		memory := textIf(d.MemoryBytes > 0, fmt.Sprintf("%d MiB", d.MemoryBytes>>20))
		pcie := textIf(d.PCIe.Generation > 0, fmt.Sprintf("%d x%d", d.PCIe.Generation, d.PCIe.Width))
		tableRow(t, deviceLabel(d), d.Host, strings.Join(ranks[i], ","), d.Name, d.Arch, memory, d.PCI, pcie, numaText(d.NUMA), deviceFeatures(d))
	}
	fmt.Fprintf(t, "fp8 means %s.\n", v.FP8())
}

func (v topologyView) ranksByDevice() [][]string {
	ranks := make([][]string, len(v.Devices))
	for i, r := range v.Ranks {
		if r.Device != nil {
			ranks[*r.Device] = append(ranks[*r.Device], strconv.Itoa(i))
		}
	}
	return ranks
}

func deviceLabel(d topology.Device) string {
	if d.Index < 0 {
		return "hidden"
	}
	return fmt.Sprintf("%s:%d", d.Platform, d.Index)
}

func deviceFeatures(d topology.Device) string {
	nv := d.NVLink
	features := []string{
		d.Mode + textIf(d.Mode != "" && d.Mode != "SPX", fmt.Sprintf(" %d", d.Partition)),
		textIf(d.C2C, "C2C"),
		textIf(nv.Links > 0, fmt.Sprintf("NVLink %s x%d", nv.Version, nv.Links)),
		textIf(nv.SwitchLinks > 0, "NVSwitch"),
		textIf(nv.Cluster != "", fmt.Sprintf("cluster %s clique %d", nv.Cluster, nv.Clique)),
		textIf(d.Hive != "", "hive "+d.Hive),
	}
	return strings.Join(slices.DeleteFunc(features, func(f string) bool { return f == "" }), ", ")
}

func bytesPerSecond(rate float64) string {
	if rate == 0 {
		return "unknown"
	}
	return humanize.SIWithDigits(rate, 2, "B/s")
}

func linkSpeed(l topology.Link) string {
	switch {
	case l.Bandwidth == 0:
		return "unknown"
	case l.PerPair:
		return bytesPerSecond(l.Bandwidth) + " a pair"
	}
	return bytesPerSecond(l.Bandwidth) + " a rank"
}

func (v topologyView) links(t *bytes.Buffer) {
	if len(v.Links) == 0 {
		t.WriteString("One rank, so no link to plan. See --local and --job, or give a file for each host.\n")
		return
	}
	tableRow(t, "LINK", "CLASS", "BANDWIDTH", "LATENCY", "MEASURED", "RANKS")
	for i, l := range v.Links {
		const shown = 3
		var pairs []string
		for _, p := range l.Pairs[:min(shown, len(l.Pairs))] {
			if p[0] == p[1] {
				pairs = append(pairs, "among "+p[0])
			} else {
				pairs = append(pairs, p[0]+" with "+p[1])
			}
		}
		more := textIf(len(l.Pairs) > shown, fmt.Sprintf("; and %d more", len(l.Pairs)-shown))
		latency := textIf(l.Latency > 0, humanize.SIWithDigits(l.Latency, 1, "s"))
		tableRow(t, i, l.Class, linkSpeed(l), latency, cmp.Or(textIf(l.Measured, "yes"), "no"), strings.Join(pairs, "; ")+more)
	}
	var routes []string
	takers := map[string]int{}
	for _, r := range v.Ranks {
		if takers[r.Route]++; r.Route != "" && takers[r.Route] == 1 {
			routes = append(routes, r.Route)
		}
	}
	for _, route := range routes {
		fmt.Fprintf(t, "Route of %d of %d ranks: %s.\n", takers[route], len(v.Ranks), route)
	}
}

func (v topologyView) matrix(t *bytes.Buffer) {
	n := len(v.Ranks)
	if n < 2 || n > maxMatrixRanks {
		return
	}
	header := []any{"LINK OF"}
	for b := range n {
		header = append(header, b)
	}
	tableRow(t, header...)
	for a := range n {
		row := []any{fmt.Sprintf("rank %d", a)}
		for b := range n {
			row = append(row, textIf(a != b, strconv.Itoa(v.Between(a, b))))
		}
		tableRow(t, row...)
	}
}

func (v topologyView) codecs(t *bytes.Buffer) {
	for i, c := range v.Codecs {
		if i == 0 {
			tableRow(t, "CODEC", "BYTES A VALUE", "ERROR", "ENCODE", "DECODE")
		}
		tableRow(t, c.Name, fmt.Sprintf("%.3f", c.BytesPerValue), c.Error, bytesPerSecond(c.Encode), bytesPerSecond(c.Decode))
	}
}

func (v topologyView) choices(t *bytes.Buffer) {
	switch {
	case len(v.Links) == 0:
		return
	case v.noPlan != nil:
		fmt.Fprintf(t, "No plan: %v. --job measures it.\n", v.noPlan)
		return
	}
	fmt.Fprintf(t, "Plan for an error of at most %g%s:\n", v.plan.MaxError, textIf(v.saved, ", as saved (--replan makes it anew)"))
	tableRow(t, "LINK", "CLASS", "FROM VALUES", "CODEC", "WHY")
	for _, c := range v.plan.Choices {
		tableRow(t, c.Link, v.Links[c.Link].Class, c.MinValues, c.Codec, c.Reason)
	}
}
