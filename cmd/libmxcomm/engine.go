package main

/*
#include "engine.h"

// cgo drops const. With these, the C compiler holds the exports to the header.
typedef const char const_char;
typedef const int64_t const_word;
typedef const mxcomm_call const_call;
typedef const mxcomm_memory const_memory;
*/
import "C"

import (
	"encoding/json"
	"runtime/cgo"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/kernel"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

func newHandle(v any) C.uint64_t { return C.uint64_t(cgo.NewHandle(v)) }

func value[T any](handle C.uint64_t) T { return cgo.Handle(handle).Value().(T) }

func words(start *C.const_word, count C.int64_t) []int {
	return unsafe.Slice((*int)(unsafe.Pointer(start)), count)
}

//export mxcomm_plan
func mxcomm_plan(call *C.const_call, send *C.const_word, sendWords C.int64_t, recv *C.const_word, recvWords C.int64_t, out *C.int64_t, room C.int64_t) *C.char {
	return guard(func() error {
		p, err := newPlanned(call, words(send, sendWords), words(recv, recvWords))
		if err != nil {
			return err
		}
		table := unsafe.Slice((*int)(unsafe.Pointer(out)), room)
		table[0], table[1] = int(newHandle(p)), p.tableWords()
		if table[1] <= len(table) {
			p.fillTable(table[2:])
		}
		return nil
	})
}

//export mxcomm_step
func mxcomm_step(handle C.uint64_t, step C.int64_t, memory *C.const_memory) *C.char {
	return guard(func() error { return value[*planned](handle).step(int(step), memory) })
}

//export mxcomm_account
func mxcomm_account(handle C.uint64_t, legs C.int32_t, text **C.char) *C.char {
	return guard(func() error {
		data, err := json.Marshal(value[*planned](handle).account(legs != 0))
		if err == nil {
			*text = C.CString(string(data))
		}
		return err
	})
}

//export mxcomm_fixed
func mxcomm_fixed(codec *C.const_char, policy *C.uint64_t) *C.char {
	return guard(func() error {
		spec, err := format.Parse(C.GoString(codec))
		if err == nil {
			*policy = newHandle(plan.Fixed(spec))
		}
		return err
	})
}

//export mxcomm_check_name
func mxcomm_check_name(name *C.const_char) *C.char {
	return guard(func() error { return plan.CheckName(C.GoString(name)) })
}

//export mxcomm_resolver
func mxcomm_resolver(planFile *C.const_char) C.uint64_t {
	return newHandle(&auto.Resolver{PlanFile: C.GoString(planFile), Getenv: getenv})
}

//export mxcomm_resolve
func mxcomm_resolve(resolver C.uint64_t, name *C.const_char, rank, ranks, platform, device C.int32_t, ask C.mxcomm_ask, policy *C.uint64_t) *C.char {
	return guard(func() error {
		r := &callerRanks{rank: int(rank), size: int(ranks), at: place{platform, device}, callback: ask}
		resolved, err := r.resolve(value[*auto.Resolver](resolver), C.GoString(name))
		if err == nil {
			*policy = newHandle(resolved)
		}
		return err
	})
}

//export mxcomm_domains
func mxcomm_domains(stated *C.const_char, rank, ranks, platform C.int32_t, ask C.mxcomm_ask, numbers *C.int64_t, domains *C.uint64_t) *C.char {
	return guard(func() error {
		r := &callerRanks{rank: int(rank), size: int(ranks), at: place{platform: platform}, callback: ask}
		found, err := r.domains(C.GoString(stated))
		if err != nil {
			return err
		}
		for rank, list := 0, words(numbers, C.int64_t(ranks)); rank < r.size; rank++ {
			list[rank] = found.Of(rank)
		}
		*domains = newHandle(found)
		return nil
	})
}

//export mxcomm_label
func mxcomm_label(stated *C.const_char, platform, probe C.int32_t, ask C.mxcomm_ask, label **C.char) *C.char {
	return guard(func() error {
		r := &callerRanks{size: 1, at: place{platform: platform}, callback: ask}
		*label = C.CString(r.label(C.GoString(stated), probe != 0))
		return nil
	})
}

//export mxcomm_release
func mxcomm_release(handles *C.const_word, count C.int64_t) {
	for _, handle := range words(handles, count) {
		switch p := cgo.Handle(handle).Value().(type) {
		case *planned:
			if p.collective <= C.MXCOMM_POOLED {
				p.Recycle()
			}
		case *gpuPeers:
			p.close()
		case *groupBases:
			p.close()
		case *hostPeers:
			_ = p.Link.Close() // Python has nobody to tell.
		}
		cgo.Handle(handle).Delete()
	}
}

//export mxcomm_threads
func mxcomm_threads(threads C.int32_t) { kernel.SetThreads(int(threads)) }
