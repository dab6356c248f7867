package atomicfile

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// createUnnamed fails where the file system lacks O_TMPFILE, as NFS does, and
// where link could not find the file later.
func createUnnamed(dir string) (*os.File, error) {
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o666)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(procPath(file)); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// link goes through /proc because linking the descriptor itself takes privileges.
func link(file *os.File, path string) error {
	return unix.Linkat(unix.AT_FDCWD, procPath(file), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
}

func procPath(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }
