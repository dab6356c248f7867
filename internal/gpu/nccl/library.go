// Package nccl is the part of NCCL that moves bytes between GPUs, loaded at run
// time. RCCL has the same interface, and stands in its place on HIP.
package nccl

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/mxcomm/mxcomm/internal/gpu/dl"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

const (
	success    = 0
	inProgress = 7

	// oldest is 2.14.0, the first release whose calls need not block.
	oldest = 21400
	// threadless is 2.27.0, the first release whose work belongs to no thread.
	threadless = 22700
)

// ID is an ncclUniqueId: where the ranks of a communicator meet.
type ID [128]byte

// Library is a loaded NCCL or RCCL.
type Library struct {
	// Name is "NCCL" or "RCCL".
	Name string

	release int32 // as ncclGetVersion numbers it

	// The calls of every exchange go through SyscallN, which is the quicker.
	send, recv, allGather, groupStart, groupEnd, asyncError uintptr

	version     func(*int32) int32
	uniqueID    func(*ID) int32
	initRank    func(comm *uintptr, ranks int32, id idByValue, rank int32, config *config) int32
	finalize    func(comm uintptr) int32
	destroy     func(comm uintptr) int32
	abort       func(comm uintptr) int32
	errorString func(status int32) string
	lastError   func(comm uintptr) string
}

type idByValue struct{ words [len(ID{}) / 8]uint64 }

// Load finds the platform's library. MXCOMM_NCCL_LIBRARY names another file.
func Load(platform string) (*Library, error) {
	l, files := &Library{Name: "NCCL"}, []string{"libnccl.so.2"}
	if platform == driver.HIP {
		l.Name, files = "RCCL", []string{"librccl.so.1", "librccl.so", "/opt/rocm/lib/librccl.so"}
	}
	if file := os.Getenv("MXCOMM_NCCL_LIBRARY"); file != "" {
		files = []string{file}
	}
	if os.Getenv("NCCL_COMM_BLOCKING") == "1" {
		return nil, errors.New("NCCL_COMM_BLOCKING=1 would let a call outlast its deadline: unset it")
	}
	handle, _, err := dl.Open(files...)
	if err != nil {
		return nil, fmt.Errorf("cannot load %s (set MXCOMM_NCCL_LIBRARY to its file): %w", l.Name, err)
	}
	for name, target := range map[string]any{
		"ncclSend": &l.send, "ncclRecv": &l.recv, "ncclAllGather": &l.allGather,
		"ncclGroupStart": &l.groupStart, "ncclGroupEnd": &l.groupEnd,
		"ncclCommGetAsyncError": &l.asyncError, "ncclGetUniqueId": &l.uniqueID, "ncclGetVersion": &l.version,
		"ncclCommInitRankConfig": &l.initRank, "ncclCommFinalize": &l.finalize, "ncclCommDestroy": &l.destroy,
		"ncclCommAbort": &l.abort, "ncclGetErrorString": &l.errorString, "ncclGetLastError": &l.lastError,
	} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("%s lacks %s (2.14 is the oldest release that works): %w", l.Name, name, err)
		}
		if plain, ok := target.(*uintptr); ok {
			*plain = address
		} else {
			purego.RegisterFunc(target, address)
		}
	}
	if err := l.check("ncclGetVersion", l.version(&l.release)); err != nil {
		return nil, err
	}
	return l, nil
}

// NewID starts a meeting point in this process.
func (l *Library) NewID() (ID, error) {
	var id ID
	err := l.check("ncclGetUniqueId", l.uniqueID(&id))
	return id, err
}

func (id ID) byValue() idByValue {
	var v idByValue
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&v)), len(id)), id[:])
	return v
}

// check turns a status into an error. Work in progress is not an error.
func (l *Library) check(call string, status int32) error {
	if status == success || status == inProgress {
		return nil
	}
	return fmt.Errorf("%s: %s: %s: %s", l.Name, call, l.errorString(status), l.lastError(0))
}

//go:uintptrescapes
func (l *Library) call(name string, address uintptr, args ...uintptr) error {
	status, _, _ := purego.SyscallN(address, args...)
	return l.check(name, int32(status))
}
