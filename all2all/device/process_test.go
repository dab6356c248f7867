package device_test

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/transport"
)

var patience = flag.Duration("patience", 2*time.Minute, "limit for each job of several processes")

// TestNCCLProcesses runs ranks as processes, which share GPU 0.
func TestNCCLProcesses(t *testing.T) {
	scenarios := func(t *testing.T, large int) {
		t.Run("equal", func(t *testing.T) { twoRanks(t, "equal", large, 0) })
		t.Run("two domains", func(t *testing.T) { twoDomains(t, "levels", large/4, 0) })
		t.Run("two domains, stop", func(t *testing.T) { twoDomains(t, string(transport.Timeout), large/4, syscall.SIGSTOP) })
		t.Run("mismatch", func(t *testing.T) { twoRanks(t, "mismatch", large, 0) })
		t.Run("kill", func(t *testing.T) { twoRanks(t, string(transport.Lost), large, syscall.SIGKILL) })
		t.Run("stop", func(t *testing.T) { twoRanks(t, string(transport.Timeout), large, syscall.SIGSTOP) })
	}
	t.Run("stand-in", func(t *testing.T) {
		nccltest.Use(t)
		scenarios(t, 1000)
	})
	t.Run("hardware", func(t *testing.T) {
		open(t, "cuda")
		if _, err := nccl.Load("cuda"); err != nil {
			t.Skipf("not run on hardware: %v", err)
		}
		scenarios(t, 13_000_003)
	})
}

// twoRanks sends rank 1 the signal, if any, once both are in their loops.
func twoRanks(t *testing.T, scenario string, large int, signal syscall.Signal) {
	processes(t, "TestRankProcess", 2, signal, func(rank int) []string {
		return []string{"SCENARIO=" + scenario, fmt.Sprint("LARGE=", large), fmt.Sprint("NCCL_HOSTID=test-", rank)}
	})
}

// twoDomains is twoRanks for four ranks in two stated domains, which loop over reductions.
func twoDomains(t *testing.T, scenario string, large int, signal syscall.Signal) {
	processes(t, "TestRankProcess", 4, signal, func(rank int) []string {
		return []string{"SCENARIO=" + scenario, fmt.Sprint("LARGE=", large), fmt.Sprint("NCCL_HOSTID=test-", rank), fmt.Sprint("MXCOMM_DOMAIN=", rank/2), "CUDA_DEVICE_MAX_CONNECTIONS=1"}
	})
}

// processes runs a test as each rank of a job. Rank 1 gets the signal, if any, once it says "looping".
func processes(t *testing.T, test string, size int, signal syscall.Signal, env func(rank int) []string) {
	ctx, cancel := context.WithTimeout(t.Context(), *patience)
	defer cancel()
	port := must(launch.FreePort())
	ranks, outputs := make([]*exec.Cmd, size), make([]*bufio.Reader, size)
	for rank := range ranks {
		cmd := exec.CommandContext(ctx, must(os.Executable()), "-test.run=^"+test+"$")
		cmd.Env = append(append(os.Environ(), env(rank)...), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
			fmt.Sprint("MXCOMM_SEED=127.0.0.1:", port), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1")
		outputs[rank] = bufio.NewReader(must(cmd.StdoutPipe()))
		cmd.Stderr = cmd.Stdout
		check(cmd.Start())
		defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		ranks[rank] = cmd
	}
	if signal != 0 {
		if line, _ := outputs[1].ReadString('\n'); line != "looping\n" {
			t.Fatalf("rank 1: %s%s", line, must(io.ReadAll(outputs[1])))
		}
		time.Sleep(100 * time.Millisecond)
		check(ranks[1].Process.Signal(signal))
	}
	for rank, cmd := range ranks {
		if signal != 0 && rank == 1 {
			continue
		}
		output := must(io.ReadAll(outputs[rank]))
		if err := cmd.Wait(); err != nil {
			t.Errorf("rank %d: %v", rank, err)
		}
		t.Logf("rank %d: %s", rank, output)
	}
}

func TestRankProcess(t *testing.T) {
	scenario := os.Getenv("SCENARIO")
	if scenario == "" {
		t.Skip("runs only as a child of TestNCCLProcesses")
	}
	var large int
	must(fmt.Sscan(os.Getenv("LARGE"), &large))
	d := open(t, "cuda")
	g := must(mxcomm.Join(t.Context(), mxcomm.Config{Timeout: time.Minute}))
	r := newRank(t, g, d, device.NCCL)
	switch scenario {
	case "equal":
		r.everything(large)
	case "levels":
		for _, r.dtype = range []compress.DType{compress.Float32, compress.BFloat16} {
			r.flat(1000, all2all.WithMean())
			r.reductions(large)
			r.feedback()
		}
	case "mismatch":
		values, _ := r.upload(make([]float32, 64+g.Rank()))
		err := r.group.AllReduce(t.Context(), r.stream, values, values)
		if err == nil || !strings.Contains(err.Error(), "64 values") || !strings.Contains(err.Error(), "65 values") {
			t.Errorf("got %v, want both lengths", err)
		}
	default:
		err := r.loopUntilFailure(large)
		fmt.Println(err)
		if failure, ok := errors.AsType[*transport.Error](err); !ok || failure.Rank != 1 || string(failure.Kind) != scenario {
			t.Errorf("want rank 1 named, as %s", scenario)
		}
		// NCCL's kernels must have let go of the stream.
		check(d.Synchronize(r.stream))
	}
	check(g.Close())
}

// loopUntilFailure keeps the stream full, so that the fault meets transfers
// that are already on the GPU.
func (r *rank) loopUntilFailure(values int) error {
	src, _ := r.upload(make([]float32, 2*values))
	dst, _ := r.upload(make([]float32, 2*values))
	burst := func(limit time.Duration, dst, src gpu.Tensor) error {
		ctx, cancel := context.WithTimeout(r.t.Context(), limit)
		defer cancel()
		for range 4 {
			var err error
			if os.Getenv("MXCOMM_DOMAIN") != "" {
				err = r.group.AllReduce(ctx, r.stream, dst, src)
			} else {
				err = r.group.AllToAll(ctx, r.stream, dst, src, all2all.Splits{})
			}
			if err != nil {
				return err
			}
		}
		return r.group.Wait(r.t.Context())
	}
	check(burst(time.Minute, dst, src))
	fmt.Println("looping")
	for end := time.Now().Add(time.Minute); time.Now().Before(end); {
		if err := burst(3*time.Second, dst, src); err != nil {
			return err
		}
	}
	return nil
}
