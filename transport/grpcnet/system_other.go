//go:build !linux

package grpcnet

// Elsewhere than on Linux, only sockets and heartbeats show that a peer ended.

type process struct{}

func startOf(int) string       { return "" }
func watch(processID) *process { return nil }
func (*process) exited() bool  { return false }
func (*process) close()        {}
func (*socket) unsent() bool   { return true }
