package survey

import (
	"crypto/sha256"
	"fmt"
	"os"
)

// HostID is equal among processes that share a kernel and a loopback interface,
// and give the same label.
func HostID(label string) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	sum := sha256.Sum256(fmt.Appendf(boot, "%s\n%s", namespace, label))
	return fmt.Sprintf("%x", sum[:8])
}
