package rocm

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// kfdIdentity reads the kernel driver's record of a node, as the runtime does.
// What it lacks is empty.
func kfdIdentity(node uint32) (arch, id string) {
	text, _ := os.ReadFile(fmt.Sprintf("/sys/class/kfd/kfd/topology/nodes/%d/properties", node))
	for line := range strings.Lines(string(text)) {
		key, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		switch value, _ := strconv.ParseUint(number, 10, 64); {
		case key == "gfx_target_version" && value != 0: // 90010 is gfx90a
			arch = fmt.Sprintf("gfx%d%x%x", value/10000, value/100%100, value%100)
		case key == "unique_id":
			id = uuid(value)
		}
	}
	return arch, id
}
