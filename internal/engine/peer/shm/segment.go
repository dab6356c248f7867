package shm

import (
	"crypto/rand"
	"fmt"
	"os"
)

// Segment is plain memory that the processes of a host share. Each has a number, and
// holds the lock of that number until it calls Unlock or Close, or ends.
type Segment struct {
	mapping
	address string
	number  int
}

// Create returns zeroed memory, for a set of processes of which this is number 0.
func Create(bytes int) (*Segment, error) {
	name := "mxcomm-" + rand.Text()
	file, err := create(name, bytes)
	if err != nil {
		return nil, err
	}
	return newSegment(file, bytes, 0, fmt.Sprintln(os.Getpid(), file.Fd(), name))
}

// Open maps the segment at an Address, for the process of that number.
func Open(address string, bytes, number int) (*Segment, error) {
	var pid, fd int
	var name string
	if _, err := fmt.Sscan(address, &pid, &fd, &name); err != nil {
		return nil, fmt.Errorf("%q is no segment's address: %w", address, err)
	}
	file, err := open(pid, fd, name)
	if err != nil {
		return nil, err
	}
	return newSegment(file, bytes, number, address)
}

func newSegment(file *os.File, bytes, number int, address string) (s *Segment, err error) {
	s = &Segment{mapping{file: file}, address, number}
	if s.memory, err = mapShared(file, bytes, number); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Address is good for as long as the segment's creator has it open.
func (s *Segment) Address() string { return s.address }

// Bytes is the memory, until Close.
func (s *Segment) Bytes() []byte { return s.memory }

// Unlock releases this process's lock.
func (s *Segment) Unlock() { unlock(s.file, s.number) }

// LockedByAnother reports whether another process holds the lock of that number.
func (s *Segment) LockedByAnother(number int) bool { return locked(s.file, number) }

// Close ends this process's use of the memory.
func (s *Segment) Close() { s.close() }
