package lab

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
)

// connect joins two hosts by one cable, which costs the least processor time,
// and any other number through a switch. Both ends of each cable are shaped.
func (l *Lab) connect(ctx context.Context, rate bitrate.Rate) error {
	end := func(host int) string {
		return fmt.Sprintf("name %s address %s netns %d", Interface, mac(host), l.hosts[host].pid())
	}
	var links, ports []string
	if len(l.hosts) == 2 {
		links = []string{"link add " + end(0) + " type veth peer " + end(1)}
	} else {
		links = []string{"link add name switch up type bridge mcast_snooping 0"}
		for host := range l.hosts {
			port := fmt.Sprint("port", host)
			links = append(links, "link add name "+port+" master switch up type veth peer "+end(host))
			ports = append(ports, port)
		}
	}
	if err := l.configure(ctx, l.hub, links, ports, rate); err != nil {
		return err
	}
	for host, namespace := range l.hosts {
		links := []string{
			"link set dev lo up", "link set dev " + Interface + " up", "address add " + l.Addr(host) + "/24 dev " + Interface,
			// Linux's default, whatever this machine's is. On a link with no delay, BBR
			// keeps too little in flight once its acknowledgements queue behind data.
			fmt.Sprintf("route replace %s dev %s scope link src %s congctl cubic", subnet, Interface, l.Addr(host)),
		}
		// Learned neighbours of all namespaces share one table, which 33 hosts would fill.
		for peer := range l.hosts {
			if peer != host {
				links = append(links, fmt.Sprintf("neighbour add %s lladdr %s dev %s nud permanent", l.Addr(peer), mac(peer), Interface))
			}
		}
		if err := l.configure(ctx, namespace, links, []string{Interface}, rate); err != nil {
			return err
		}
	}
	return nil
}

const subnet = "10.77.0.0/24"

func mac(host int) string { return fmt.Sprintf("02:77:00:00:00:%02x", host+1) }

// configure runs ip on links, then limits what the devices send.
func (l *Lab) configure(ctx context.Context, n *namespace, links, devices []string, rate bitrate.Rate) error {
	if err := l.batch(ctx, n, l.tools.ip, links); err != nil || rate == 0 {
		return err
	}
	// The bucket covers a timer that is 2 ms late, and two of the kernel's 64 KiB batches.
	burst := min(max(float64(rate)/8*0.002, 128<<10), 1<<30)
	queue := min(burst+float64(rate)/8*0.05, 1<<31)
	var lines []string
	for _, device := range devices {
		lines = append(lines, fmt.Sprintf("qdisc add dev %s root tbf rate %.0fbit burst %.0f limit %.0f", device, float64(rate), burst, queue))
	}
	return l.batch(ctx, n, l.tools.tc, lines)
}

func (l *Lab) batch(ctx context.Context, n *namespace, tool string, lines []string) error {
	cmd := l.tools.command(ctx, n, tool, "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(lines, "\n") + "\n")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s (the kernel needs veth, bridge, sch_tbf and tcp_cubic)", filepath.Base(tool), err, bytes.TrimSpace(output))
	}
	return nil
}
