//go:build linux

package levels

import (
	"fmt"
	"math"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

// traffic is what one host has sent to the others: by its interface, and by its
// ranks' statistics.
type traffic struct{ counted, reported, stock float64 }

// cluster is a job in a lab, with the same number of ranks on each host.
type cluster struct {
	lab *lab.Lab
	job []*ranks.Process
}

func newCluster(t *testing.T, hosts, perHost int) cluster {
	c := cluster{lab: labtest.New(t, lab.Config{Hosts: hosts})}
	// Ranks that wait for a core acknowledge late, and TCP then probes for a loss by
	// sending bytes again: up to 3% of them. The setting is each lab host's own.
	for host := range hosts {
		if output, err := c.lab.Command(t.Context(), host, "sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_early_retrans").CombinedOutput(); err != nil {
			t.Logf("the counters include TCP's loss probes: %v: %s", err, output)
		}
	}
	for rank := range hosts * perHost {
		c.job = append(c.job, ranks.StartCommand(t, c.lab.Command(t.Context(), rank/perHost, ranks.Self(t)), "directed",
			fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", hosts*perHost),
			"MASTER_ADDR="+c.lab.Addr(0), "MASTER_PORT=29500", "MXCOMM_SECRET=levels"))
	}
	return c
}

func (c cluster) tell(o order) {
	for _, p := range c.job {
		p.Tell(o)
	}
}

// sent waits for the ranks to be idle, and returns each host's totals.
func (c cluster) sent(t *testing.T) []traffic {
	stats := make([]all2all.Stats, len(c.job))
	for rank, p := range c.job {
		p.Read("idle", &stats[rank])
	}
	counters, err := c.lab.Counters()
	if err != nil {
		t.Fatal(err)
	}
	hosts := make([]traffic, len(counters))
	for rank, s := range stats {
		host := rank * len(hosts) / len(stats)
		hosts[host].counted = float64(counters[host].SentBytes)
		hosts[host].reported += float64(s.BetweenBytes)
		hosts[host].stock += float64(s.StockBetweenBytes)
	}
	return hosts
}

func TestEachValueLeavesAHostOnce(t *testing.T) {
	// Large enough that the headers of a call are a small part of it.
	const values, calls = 1 << 23, 2
	encoded := float64(calls * compress.MustParse(codec).Size(1, values))
	for _, shape := range []struct{ hosts, perHost int }{{2, 4}, {4, 2}, {2, 8}} {
		t.Run(fmt.Sprintf("%dx%d", shape.hosts, shape.perHost), func(t *testing.T) {
			c := newCluster(t, shape.hosts, shape.perHost)
			hosts, size := float64(shape.hosts), float64(len(c.job))
			before := c.sent(t)
			for _, collective := range []struct {
				name   string
				phases float64
			}{{"all-reduce", 2}, {"reduce-scatter", 1}, {"all-gather", 1}} {
				c.tell(order{collective.name, values, calls})
				after := c.sent(t)
				ideal, ring := collective.phases*(hosts-1)/hosts*encoded, collective.phases*(size-1)/size*4*values*calls
				for host, now := range after {
					was := before[host]
					counted, reported, stock := now.counted-was.counted, now.reported-was.reported, now.stock-was.stock
					t.Logf("%s, host %d: the interface sent %.4f times the ideal and %.4f times BetweenBytes; a bf16 ring sends %.2f times that",
						collective.name, host, counted/ideal, counted/reported, ring/2/counted)
					if counted < ideal || counted > 1.05*ideal || reported != ideal || math.Abs(stock/ring-1) > 1e-4 {
						t.Errorf("%s, host %d: the interface sent %.0f bytes and BetweenBytes is %.0f, want %.0f; StockBetweenBytes is %.0f, want %.0f",
							collective.name, host, counted, reported, ideal, stock, ring)
					}
				}
				before = after
			}
			c.tell(order{})
			ranks.Succeeds(c.job...)
		})
	}
}
