// Package porttest finds a test a port for its seed.
package porttest

import (
	"testing"

	"github.com/mxcomm/mxcomm/internal/tool/launch"
)

// Free returns a port that is free for TCP and UDP on loopback.
func Free(t testing.TB) int {
	t.Helper()
	port, err := launch.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	return port
}
