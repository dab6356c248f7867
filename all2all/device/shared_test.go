//go:build linux

package device_test

import (
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

func TestStagedInSharedMemory(t *testing.T) {
	grouptest.InSharedMemory(t, TestStagedTalksToHostBuffers)
}
