// Package visible reads CUDA_VISIBLE_DEVICES and its AMD relatives.
package visible

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// Filter returns those of the devices that an environment variable selects, in
// its order. An entry is a position in devices, or else a name for byName to
// look up. As in the drivers, an unset variable selects all, and the list ends
// before the first entry that selects nothing new.
func Filter(variable string, devices []int, byName func(name string) (device int, ok bool)) []int {
	list, set := os.LookupEnv(variable)
	if !set {
		return devices
	}
	var selected []int
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		device, ok := 0, false
		if position, err := strconv.Atoi(entry); err != nil {
			device, ok = byName(entry)
		} else if position >= 0 && position < len(devices) {
			device, ok = devices[position], true
		}
		if !ok || slices.Contains(selected, device) {
			break
		}
		selected = append(selected, device)
	}
	return selected
}
