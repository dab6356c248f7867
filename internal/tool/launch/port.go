package launch

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
)

// The ports lie below those that the kernel hands out, so no other rank's
// socket gets one by chance before rank 0 has bound it.
const firstPort, ports = 10000, 9000

var (
	start = rand.IntN(ports)
	next  atomic.Int64
)

// FreePort finds a port for a seed: free for both TCP and UDP on loopback, and
// not one that it has lately returned.
func FreePort() (port int, err error) {
	for range 100 {
		port = firstPort + (start+int(next.Add(1)))%ports
		addr := fmt.Sprint("127.0.0.1:", port)
		var tcp net.Listener
		if tcp, err = net.Listen("tcp", addr); err != nil {
			continue
		}
		var udp net.PacketConn
		udp, err = net.ListenPacket("udp", addr)
		tcp.Close()
		if err == nil {
			return port, udp.Close()
		}
	}
	return 0, fmt.Errorf("finding a free port on loopback: %w", err)
}
