package main

/*
#include <stdlib.h>

#include "engine.h"

typedef const mxcomm_memory const_gpu_memory;
*/
import "C"

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/peer/gpupeer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// gpuPeers is a process group's peer memory on a GPU.
type gpuPeers struct {
	mu    sync.Mutex
	link  *gpupeer.Link
	calls *driver.Chain
	// timeout is the process group's, in nanoseconds, as of its latest call.
	timeout atomic.Int64
	// fatal is nil if a failed call is to write NaN, and raise at the next call.
	fatal func(*gpupeer.Fault)
}

// binding caches a plan's script, for as long as its link and workspace stay the same.
type binding struct {
	peers     *gpuPeers
	workspace uintptr
	script    *peer.Script
}

//export mxcomm_gpu_peers
func mxcomm_gpu_peers(domains C.uint64_t, rank, ranks, platform, device C.int32_t, seconds C.double, ask C.mxcomm_ask, answer *C.mxcomm_gpu_peers_answer) *C.char {
	return guard(func() error {
		r := &callerRanks{rank: int(rank), size: int(ranks), callback: ask}
		g := gpupeer.Group{Rank: r.rank, Ranks: r.size, Share: func(data []byte) ([][]byte, error) { return r.Share(context.Background(), data, nil) }}
		if domains != 0 {
			g.Domains = value[*plan.Domains](domains)
		}
		if g.Domains != nil && !g.Domains.Nested() {
			return nil
		}
		d, err := openGPU(place{platform, device})
		if err != nil {
			return err
		}
		p := new(gpuPeers)
		if p.setTimeout(seconds); tearsDown() {
			p.fatal = func(f *gpupeer.Fault) { endProcess(g.Rank, f) }
		}
		if ask == nil {
			p.link, err = gpupeer.Loopback((*gpucodec.Device)(d), g.Rank, g.Ranks)
		} else {
			p.link, err = gpupeer.Connect((*gpucodec.Device)(d), g)
		}
		if err != nil {
			return err
		}
		if p.calls, err = (*gpucodec.Device)(d).Context().NewChain(); err != nil {
			return errors.Join(err, p.link.Close())
		}
		*answer = C.mxcomm_gpu_peers_answer{peers: newHandle(p), round_bytes: C.int64_t(p.link.Rounds().RoundBytes), whole: C.int64_t(flag(p.link.Whole()))}
		return nil
	})
}

//export mxcomm_gpu_peers_run
func mxcomm_gpu_peers_run(peers, handle, digest C.uint64_t, memory *C.const_gpu_memory, seconds C.double, ask C.mxcomm_ask) *C.char {
	return guard(func() error {
		p, call := value[*gpuPeers](peers), value[*planned](handle)
		m, _, err := call.memory(memory)
		if err != nil {
			return err
		}
		p.setTimeout(seconds)
		workspace := uintptr(memory.workspace)
		params := gpupeer.Params{Stream: driver.Stream(memory.stream), Memory: &m, Digest: uint64(digest), Balance: call.Balance, Fatal: p.fatal}
		return p.enqueue(params, func(medium *gpupeer.Medium) error {
			if b := &call.bound; b.peers != p || b.workspace != workspace {
				if err := p.link.LoadKernels(call.Plan); err != nil {
					return err
				}
				*b = binding{p, workspace, p.link.Bind(call.Plan, peer.Workspace{Out: workspace, In: workspace, InPlace: true})}
			}
			return medium.Enqueue(call.bound.script, backend{&callerRanks{callback: ask}}, workspace)
		})
	})
}

// A greeting's failure never ends the process: it has no result, and its caller waits for it and raises.
//
//export mxcomm_gpu_peers_greet
func mxcomm_gpu_peers_greet(peers, stream C.uint64_t) *C.char {
	return guard(func() error {
		p := value[*gpuPeers](peers)
		return p.enqueue(gpupeer.Params{Stream: driver.Stream(stream), Memory: new(kernels.Memory)}, func(medium *gpupeer.Medium) error {
			return medium.Enqueue(p.link.Greeting(), nil, 0)
		})
	})
}

//export mxcomm_gpu_peers_check
func mxcomm_gpu_peers_check(peers C.uint64_t, hangUp C.int32_t) *C.char {
	return guard(func() error {
		p := value[*gpuPeers](peers)
		if hangUp == 0 {
			return p.link.Err()
		}
		p.link.Stop() // This frees any call that waits while it holds the lock.
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.link.HangUp()
	})
}

// tearsDown reports whether PyTorch's NCCL watchdog would end the process after a failure.
func tearsDown() bool {
	const noHandling, cleanUpOnly = 0, 2
	for _, name := range []string{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"} {
		// Go's copy of the environment misses what Python has set since the process started.
		if mode, err := strconv.Atoi(strings.TrimSpace(getenv(name))); err == nil {
			return mode != noHandling && mode != cleanUpOnly
		}
	}
	return true
}

// endProcess aborts, as PyTorch's watchdog does. No exit handler may run, since one could save a checkpoint.
func endProcess(rank int, f *gpupeer.Fault) {
	fmt.Fprintf(os.Stderr, "mxcomm: a collective through peer memory failed on rank %d of its group: %v\n"+
		"mxcomm: ending the process, so that no later work uses the incomplete result. "+
		"With TORCH_NCCL_ASYNC_ERROR_HANDLING=0 or 2 the result is NaN instead, and the next call raises.\n", rank, f)
	C.abort()
}

func (p *gpuPeers) setTimeout(seconds C.double) {
	const longest = 1e9 // seconds, which a Duration still holds
	p.timeout.Store(int64(min(float64(seconds), longest) * float64(time.Second)))
}

func (p *gpuPeers) enqueue(params gpupeer.Params, body func(*gpupeer.Medium) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	capturing, err := p.calls.Follow(params.Stream)
	if err := cmp.Or(err, p.link.Err()); err != nil {
		return err
	}
	params.Timeout = time.Duration(p.timeout.Load())
	return errors.Join(body(p.link.Begin(params)), p.calls.Extend(params.Stream, capturing))
}

// close waits for the calls so far, which the watchdog bounds.
func (p *gpuPeers) close() {
	// A finalizer calls this, and has nobody to report an error to.
	_, _, _ = p.calls.Wait(), p.link.Close(), p.calls.Close()
}

// backend has the process group move the messages between domains, with these questions:
//
//	start  what to send and to receive, as a JSON pair of table.go's lists for Pairs
//	await  nothing
type backend struct{ *callerRanks }

func (b backend) Start(r *plan.Round) error {
	lists := [2][]int{{}, {}}
	for i, messages := range [][]plan.Message{r.Send, r.Recv} {
		for _, m := range messages {
			lists[i] = append(lists[i], m.Peer, m.At, m.At+m.Bytes)
		}
	}
	text, err := json.Marshal(lists)
	if err == nil {
		_, err = b.ask("start", string(text))
	}
	return err
}

func (b backend) Await(*plan.Round) error {
	_, err := b.ask("await", "")
	return err
}
