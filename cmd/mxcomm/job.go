package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/all2all/device"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

// jobFlags say where the ranks of a command are, and how they talk.
type jobFlags struct {
	local             int
	device, transport string
	route             string
	timeout           time.Duration
	insecure, json    bool
}

func (f *jobFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.IntVar(&f.local, "local", 0, "start this many ranks on loopback; without it, be one rank of a job")
	flags.StringVar(&f.device, "device", "cpu", "where the tensors are: cpu, cuda or hip")
	flags.StringVar(&f.transport, "transport", "grpc", "what moves the bytes: grpc or, between GPUs, nccl (RCCL on hip)")
	flags.StringVar(&f.route, "route", "", "auto: a host's ranks share memory if they can; network: never; peer: always, GPUs too; or MXCOMM_ROUTE")
	flags.DurationVar(&f.timeout, "timeout", 30*time.Second, "limit for joining, and for each exchange; or MXCOMM_TIMEOUT")
	flags.BoolVar(&f.insecure, "insecure", false, "listen beyond loopback without MXCOMM_SECRET")
	flags.BoolVar(&f.json, "json", false, "print one JSON value")
}

// check tidies the flags, and refuses what no rank could run.
func (f *jobFlags) check(cmd *cobra.Command) error {
	f.device, f.transport = strings.ToLower(strings.TrimSpace(f.device)), strings.ToLower(strings.TrimSpace(f.transport))
	if f.transport == "rccl" {
		f.transport = "nccl"
	}
	switch {
	case cmd.Flags().Changed("local") && (f.local < 1 || f.local > launch.MaxRanks):
		return fmt.Errorf("--local is %d: it takes 1 to %d ranks", f.local, launch.MaxRanks)
	case f.device != "cpu" && f.device != driver.CUDA && f.device != driver.HIP:
		return fmt.Errorf("--device %q is not one of cpu, cuda and hip", f.device)
	case f.transport != "grpc" && f.transport != "nccl":
		return fmt.Errorf("--transport %q is not one of grpc and nccl", f.transport)
	case f.transport == "nccl" && f.device == "cpu":
		return errors.New("--transport nccl moves GPU memory: add --device cuda or --device hip")
	case f.timeout <= 0:
		return fmt.Errorf("--timeout is %v, and must be positive", f.timeout)
	}
	if !cmd.Flags().Changed("timeout") && strings.TrimSpace(os.Getenv("MXCOMM_TIMEOUT")) != "" {
		f.timeout = 0 // Join reads the variable
	}
	route, err := peer.ParseChoice(cmp.Or(f.route, os.Getenv("MXCOMM_ROUTE")))
	if err != nil {
		return err
	}
	f.route = string(route)
	_, err = compress.Kernel()
	return err
}

// launches reports whether this process starts the ranks, and is none itself.
func (f *jobFlags) launches() bool { return f.local > 0 && !launch.IsRank() }

// launch runs the ranks of --local, which see the same command line.
func (f *jobFlags) launch(cmd *cobra.Command, collect func(rank int, results io.Reader) error) error {
	sharing := false
	if f.device != "cpu" {
		gpus, err := driver.Devices(f.device)
		if err != nil {
			return err
		}
		if sharing = len(gpus) < f.local; sharing {
			cmd.PrintErrf("%d ranks share %d GPUs, so the times show little\n", f.local, len(gpus))
		}
	}
	env := func(rank int) []string {
		env := []string{"NCCL_SOCKET_IFNAME=lo"}
		if sharing && f.route != string(peer.Always) {
			// NCCL refuses two ranks of one host on one GPU.
			env = append(env, fmt.Sprintf("NCCL_HOSTID=mxcomm-%d", rank), "NCCL_IB_DISABLE=1")
		}
		return env
	}
	return launch.Job{Ranks: f.local, Env: env, Collect: collect}.Run(cmd.Context(), cmd.ErrOrStderr())
}

// asRank joins the job and runs body as one of its ranks.
func (f *jobFlags) asRank(ctx context.Context, body func(context.Context, *all2all.Group, trial.Site) error) (err error) {
	if f.local > 0 {
		ctx = launch.WatchLauncher(ctx)
	}
	group, err := mxcomm.Join(ctx, mxcomm.Config{Timeout: f.timeout, Insecure: f.insecure, Route: f.route})
	if errors.Is(err, mxcomm.ErrNoRank) {
		return fmt.Errorf("%w; or add --local N to start N ranks here", err)
	} else if err != nil {
		return err
	}
	if f.device == "cpu" {
		return errors.Join(blame(group, body(ctx, group, trial.Host{Group: group})), group.Close())
	}
	gpu, err := mxcomm.OpenGPU(f.device)
	if err != nil {
		return errors.Join(blame(group, err), group.Close())
	}
	route := device.Staged
	if f.route == string(peer.Always) {
		route = device.Peer
	} else if f.transport == "nccl" {
		route = device.NCCL
	}
	onGPU, err := device.NewGroup(ctx, group, gpu, route)
	if err == nil {
		err = blame(group, body(ctx, group, trial.GPU{Group: onGPU, Device: gpu}))
	}
	return errors.Join(err, group.Close(), gpu.Close())
}

// blame tells the other ranks of this one's error, if any.
func blame(group *all2all.Group, err error) error {
	if err == nil || group.Err() != nil {
		return err
	}
	return (*exchange.Group)(group).Abort("it stopped", err)
}

// checkMemory refuses tensors of more float32 values than this host can hold.
func checkMemory(values float64) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return os.NewSyscallError("sysinfo", err)
	}
	if have := info.Totalram * uint64(info.Unit); 4*values > float64(have) {
		return fmt.Errorf("the tensors need %s of memory, and this host has %s", humanize.SIWithDigits(4*values, 1, "B"), humanize.Bytes(have))
	}
	return nil
}
