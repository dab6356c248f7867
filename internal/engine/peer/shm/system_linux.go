package shm

import (
	"cmp"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// scope is equal among the processes of a host that see each other in /proc as one user.
func scope() string {
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	return fmt.Sprint(namespace, os.Geteuid())
}

// create makes a file that is in no file system, and whose size is fixed.
func create(name string, bytes int) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err = cmp.Or(file.Chmod(0o600), file.Truncate(int64(bytes))); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// open opens what another process has created, and no other file of it.
func open(pid, fd int, name string) (*os.File, error) {
	path := fmt.Sprintf("/proc/%d/fd/%d", pid, fd)
	target, err := os.Readlink(path)
	if err != nil {
		return nil, err
	}
	if target != "/memfd:"+name+" (deleted)" {
		return nil, fmt.Errorf("%s is not the group's memory", path)
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// mapShared also locks a byte of the file. The lock ends with the process, and no child inherits it.
func mapShared(file *os.File, bytes, lock int) ([]byte, error) {
	if info, err := file.Stat(); err != nil || info.Size() != int64(bytes) {
		return nil, cmp.Or(err, fmt.Errorf("the group's memory does not have %d bytes", bytes))
	}
	if err := unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: int64(lock), Len: 1}); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return mapMemory(int(file.Fd()), bytes, unix.MAP_SHARED)
}

func unlock(file *os.File, lock int) {
	// If this fails, the lock lasts until the file is closed.
	_ = unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: int64(lock), Len: 1})
}

// locked reports whether another process holds a byte of the file.
func locked(file *os.File, lock int) bool {
	query := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(lock), Len: 1}
	return unix.FcntlFlock(file.Fd(), unix.F_GETLK, &query) != nil || query.Type != unix.F_UNLCK
}

func mapPrivate(bytes int) ([]byte, error) {
	return mapMemory(-1, bytes, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
}

func mapMemory(fd, bytes, flags int) ([]byte, error) {
	memory, err := unix.Mmap(fd, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// A data loader's workers have no use for it, and a core dump would fill in every page.
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	_ = unix.Madvise(memory, unix.MADV_DONTDUMP)
	return memory, nil
}

func unmap(memory []byte) error { return unix.Munmap(memory) }

func core() (number uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&number)), 0, 0)
	return number
}

const opWait, opWake = 0, 1

// futexWait blocks while the word has the value, up to the limit. It may return early.
func futexWait(word *atomic.Uint32, value uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), opWait, uintptr(value), uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

func futexWake(word *atomic.Uint32) {
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), opWake, 1)
}
