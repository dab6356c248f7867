package gossip_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"sync"

	"github.com/mxcomm/mxcomm/topology/gossip"
)

func ExampleJoin() {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	free.Close()

	nodes := make([]*gossip.Node, 2)
	var wg sync.WaitGroup
	for rank := range nodes {
		wg.Go(func() {
			node, err := gossip.Join(context.Background(), gossip.Config{
				Rank: rank, Size: 2, Seed: free.Addr().String(),
				// A real rank opens its data listener here.
				Listen: func(netip.Addr) (uint16, error) { return uint16(7000 + rank), nil },
			})
			if err != nil {
				log.Fatal(err)
			}
			nodes[rank] = node
		})
	}
	wg.Wait()
	for _, m := range nodes[1].Roster().Members {
		fmt.Println(m.Rank, m.Addr)
	}
	for _, node := range nodes {
		node.Close()
	}
	// Output:
	// 0 127.0.0.1:7000
	// 1 127.0.0.1:7001
}
