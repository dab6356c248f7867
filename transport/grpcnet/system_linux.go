package grpcnet

import (
	"bytes"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// startOf identifies the process that has pid here, among all processes of all
// hosts and containers. It is empty if /proc does not tell.
func startOf(pid int) string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return ""
	}
	namespace, err := os.Readlink("/proc/self/ns/pid")
	if err != nil {
		return ""
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return ""
	}
	// The start time is the 20th field after the name, which may hold spaces.
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 20 {
		return ""
	}
	return fmt.Sprintf("%s %s %s", bytes.TrimSpace(boot), namespace, fields[19])
}

// process is a descriptor of a peer's process. A nil one never exits.
type process struct{ fd int }

// watch returns nil unless the process is another one on this host.
func watch(id processID) *process {
	if id.Start == "" || id.PID == os.Getpid() || startOf(id.PID) != id.Start {
		return nil
	}
	fd, err := unix.PidfdOpen(id.PID, 0)
	if err != nil {
		return nil
	}
	return &process{fd}
}

func (p *process) exited() bool {
	if p == nil {
		return false
	}
	fds := []unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}
	_, err := unix.Poll(fds, 0)
	return err == nil && fds[0].Revents&unix.POLLIN != 0
}

func (p *process) close() {
	if p != nil {
		unix.Close(p.fd)
	}
}

// unsent reports whether the peer's host may not have all that was written.
func (s *socket) unsent() bool {
	conn, ok := s.Conn.(syscall.Conn)
	if !ok {
		return true
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return true
	}
	var queued int
	if raw.Control(func(fd uintptr) { queued, err = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) }) != nil {
		return false // already closed
	}
	return err != nil || queued > 0
}
