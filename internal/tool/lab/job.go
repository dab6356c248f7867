package lab

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

const (
	maxRanks = 1024
	// grace is how long ranks get to report a peer's failure, and again to obey SIGTERM.
	grace = 3 * time.Second
)

// Job is a command that runs once for each rank.
type Job struct {
	Command      []string
	RanksPerHost int
	Env          []string                 // added to ours
	Stdout       func(rank int) io.Writer // nil discards it
	Stderr       io.Writer                // all ranks write to it at once
}

// Run starts the ranks with the variables that torchrun would set and a fresh
// secret, and waits for them. It returns the first failure, and ends the others.
func (l *Lab) Run(ctx context.Context, job Job) error {
	if job.RanksPerHost < 1 || job.RanksPerHost > maxRanks/len(l.hosts) {
		return fmt.Errorf("%d hosts take 1 to %d ranks each, not %d", len(l.hosts), maxRanks/len(l.hosts), job.RanksPerHost)
	}
	if _, err := exec.LookPath(job.Command[0]); err != nil {
		return err
	}
	world, secret := len(l.hosts)*job.RanksPerHost, rand.Text()
	ranks, stop := context.WithCancel(ctx)
	defer stop()
	done := make(chan error)
	for rank := range world {
		host := rank / job.RanksPerHost
		cmd := l.Command(ranks, host, job.Command[0], job.Command[1:]...)
		// The ranks share this machine's cores. The user's own value comes later, and wins.
		threads := fmt.Sprint("OMP_NUM_THREADS=", max(1, runtime.GOMAXPROCS(0)/world))
		cmd.Env = append(append([]string{threads}, os.Environ()...),
			fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", world), fmt.Sprint("GROUP_RANK=", host),
			fmt.Sprint("LOCAL_RANK=", rank%job.RanksPerHost), fmt.Sprint("LOCAL_WORLD_SIZE=", job.RanksPerHost),
			"MASTER_ADDR="+l.Addr(0), "MASTER_PORT=29500", "MXCOMM_SECRET="+secret,
			"GLOO_SOCKET_IFNAME="+Interface, "NCCL_SOCKET_IFNAME="+Interface)
		cmd.Env = append(cmd.Env, job.Env...)
		if job.Stdout != nil {
			cmd.Stdout = job.Stdout(rank)
		}
		cmd.Stderr = job.Stderr
		// In a group of its own, a rank gets one signal for Ctrl-C: ours.
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
		cmd.WaitDelay = grace
		go func() {
			if err := cmd.Run(); err != nil && (cmd.ProcessState == nil || !cmd.ProcessState.Success()) {
				done <- fmt.Errorf("rank %d on %s: %w", rank, l.Addr(host), err)
				return
			}
			done <- nil
		}()
	}
	var first error
	for range world {
		if err := <-done; err != nil && first == nil {
			first = err
			defer time.AfterFunc(grace, stop).Stop()
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return first
}
