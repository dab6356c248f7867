//go:build !linux

package shm

import (
	"errors"
	"os"
	"sync/atomic"
	"time"
)

// No file is ever made here, so no link is, and only the first two functions are reached.

var errSystem = errors.New("it needs Linux")

func scope() string                                   { return "" }
func create(string, int) (*os.File, error)            { return nil, errSystem }
func open(int, int, string) (*os.File, error)         { return nil, errSystem }
func mapShared(*os.File, int, int) ([]byte, error)    { return nil, errSystem }
func mapPrivate(int) ([]byte, error)                  { return nil, errSystem }
func unmap([]byte) error                              { return errSystem }
func unlock(*os.File, int)                            {}
func locked(*os.File, int) bool                       { return false }
func core() uint32                                    { return 0 }
func futexWait(*atomic.Uint32, uint32, time.Duration) {}
func futexWake(*atomic.Uint32)                        {}
