package main

/*
#include "engine.h"

typedef const void const_values;
*/
import "C"

import (
	"encoding/json"
	"strconv"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/bases/gpubases"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// groupBases is a process group's bases for the tensors of one device.
type groupBases struct {
	cache *bases.Cache
	gpu   *gpubases.Device // nil for the host
	state *C.mxcomm_bases_state
	lease *bases.Lease // of the current call
}

//export mxcomm_budget
func mxcomm_budget(bytes, shares C.int64_t, budget *C.uint64_t) *C.char {
	return guard(func() (err error) {
		limit := int(bytes)
		if limit < 0 {
			limit, err = bases.DefaultLimit()
		}
		if err == nil {
			*budget = newHandle(bases.NewBudget(limit / int(shares)))
		}
		return err
	})
}

//export mxcomm_budget_used
func mxcomm_budget_used(budget C.uint64_t, wantsPeak C.int32_t) C.int64_t {
	now, peak := value[*bases.Budget](budget).Used()
	if wantsPeak != 0 {
		return C.int64_t(peak)
	}
	return C.int64_t(now)
}

//export mxcomm_bases
func mxcomm_bases(budget C.uint64_t, platform, index, onGPU C.int32_t, state *C.mxcomm_bases_state, handle *C.uint64_t) *C.char {
	return guard(func() error {
		b := &groupBases{cache: bases.NewCache(value[*bases.Budget](budget)), state: state}
		device, err := place{platform, index}.orHost()
		if device != nil {
			b.gpu, err = gpubases.Open((*gpucodec.Device)(device), onGPU != 0)
		}
		if err == nil {
			*handle = newHandle(b)
		}
		return err
	})
}

//export mxcomm_bases_lend
func mxcomm_bases_lend(handle, planHandle, key C.uint64_t, values *C.const_values, count C.int64_t, ask C.mxcomm_ask) *C.char {
	return guard(func() (err error) {
		b, p := value[*groupBases](handle), value[*planned](planHandle)
		call := bases.Call{
			Plan: p.Plan, DType: p.source, Key: uint64(key), Allocate: bases.OnHost,
			Values: unsafe.Slice((*byte)(unsafe.Pointer(values)), int(count)*p.source.Size()),
			Poll: func(own int) (all []int, err error) {
				answer, err := (&callerRanks{callback: ask}).ask("poll", strconv.Itoa(own))
				if err == nil {
					err = json.Unmarshal([]byte(answer), &all)
				}
				return all, err
			},
		}
		if b.gpu != nil {
			call.Allocate = func(bytes int) (bases.Block, error) { return b.gpu.Allocate(p.Changes, p.source, bytes) }
		}
		b.lease, err = b.cache.Lend(call)
		return err
	})
}

//export mxcomm_bases_sent
func mxcomm_bases_sent(handle C.uint64_t, counts *C.int64_t) {
	lease := value[*groupBases](handle).lease
	copy(words(counts, 3), []int{lease.Bytes, lease.Between, lease.Uncached})
}

// current returns the call's lease, with the lengths that the link has last read.
func (b *groupBases) current() *bases.Lease {
	s := b.state
	arrivals := words((*C.int64_t)(unsafe.Add(unsafe.Pointer(s), C.sizeof_mxcomm_bases_state)), s.count)
	b.lease.Lengths = bases.Lengths{Stride: int(s.stride), Own: int(s.own), Sent: int(s.sent), Arrivals: arrivals}
	return b.lease
}

func (b *groupBases) onGPU(op *plan.Op, memory *C.mxcomm_memory) error {
	return b.gpu.Run(op, &gpubases.Call{
		Lease: b.lease, Stream: driver.Stream(memory.stream), Asserts: b.state.asserts != 0,
		Areas: [...]uintptr{plan.InWorkspace: uintptr(memory.workspace), plan.InSource: uintptr(memory.src), plan.InDestination: uintptr(memory.dst)},
	})
}

func (b *groupBases) close() {
	if b.cache.Close(); b.gpu != nil {
		_ = b.gpu.Close() // Python has nobody to tell.
	}
}

//export mxcomm_delta_length
func mxcomm_delta_length(values *C.const_values, base unsafe.Pointer, count C.int64_t, dtype C.int32_t, length *C.int64_t) *C.char {
	return guard(func() error {
		t := format.DType(dtype)
		at := func(p unsafe.Pointer) []byte { return unsafe.Slice((*byte)(p), int(count)*t.Size()) }
		*length = C.int64_t(delta.Encode(make([]byte, delta.Bound(int(count), t)), at(unsafe.Pointer(values)), at(base), t))
		return nil
	})
}
