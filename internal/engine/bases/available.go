package bases

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// DefaultLimit is a quarter of the host's memory that is still available to this job.
func DefaultLimit() (int, error) {
	bytes, err := available(os.DirFS("/"))
	return bytes / 4, err
}

// available is the least that the host, or any control group around this process, has left.
// Both count as free the cached files that the kernel would drop first.
func available(root fs.FS) (int, error) {
	// number reads the number that follows a name in a file, or with no name the file's first.
	number := func(file, name string) (int, bool) {
		text, _ := fs.ReadFile(root, file)
		for line := range strings.Lines(string(text)) {
			if rest, found := strings.CutPrefix(line, name); found {
				n, err := strconv.Atoi(strings.TrimSpace(strings.TrimSuffix(strings.TrimSpace(rest), "kB")))
				return n, err == nil
			}
		}
		return 0, false
	}
	kibibytes, found := number("proc/meminfo", "MemAvailable:")
	if !found {
		return 0, errors.New("/proc/meminfo does not say how much memory is available, so give the cache a size")
	}
	least := kibibytes << 10
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(rest, ":")
		files, known := cgroupFiles[controller]
		// In a container the folder of its own group may be mounted at the top.
		for group = cmp.Or(group, "/"); known; group = path.Dir(group) {
			folder := path.Join(files.mount, group)
			if limit, limited := number(path.Join(folder, files.limit), ""); limited {
				used, _ := number(path.Join(folder, files.used), "")
				droppable, _ := number(path.Join(folder, "memory.stat"), files.droppable)
				least = min(least, max(0, limit-max(0, used-droppable)))
			}
			known = group != path.Dir(group)
		}
	}
	return least, nil
}

// cgroupFiles are by the controller that /proc/self/cgroup names, which in version 2 is none.
var cgroupFiles = map[string]struct{ mount, limit, used, droppable string }{
	"":       {"sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "},
	"memory": {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "},
}
