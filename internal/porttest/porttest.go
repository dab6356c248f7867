// Package porttest finds a test a port for its seed.
package porttest

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
)

// The ports lie below those that the kernel hands out, so no socket of a
// parallel test gets one by chance before rank 0 has bound it.
const first, count = 10000, 9000

var (
	start = rand.IntN(count)
	next  atomic.Int64
)

// Free returns a port that is free for TCP and UDP on loopback.
func Free(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := first + (start+int(next.Add(1)))%count
		addr := fmt.Sprint("127.0.0.1:", port)
		tcp, err := net.Listen("tcp", addr)
		if err != nil {
			continue
		}
		udp, err := net.ListenPacket("udp", addr)
		tcp.Close()
		if err == nil {
			udp.Close()
			return port
		}
	}
	t.Fatal("no free port")
	return 0
}
