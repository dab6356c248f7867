package device

import "testing"

// ShrinkSlots makes small tensors take several rounds over NCCL.
func ShrinkSlots(t *testing.T, bytes int) {
	old := slotBytes
	slotBytes = bytes
	t.Cleanup(func() { slotBytes = old })
}
