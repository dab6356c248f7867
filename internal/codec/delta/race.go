//go:build race

package delta

import (
	"runtime"
	"unsafe"
)

// raceRead tells the race detector of memory that assembly reads unseen.
func raceRead(memory []byte) { runtime.RaceReadRange(unsafe.Pointer(&memory[0]), len(memory)) }

// raceWrite does the same for memory that it writes.
func raceWrite(memory []byte) { runtime.RaceWriteRange(unsafe.Pointer(&memory[0]), len(memory)) }
