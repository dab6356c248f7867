// Command mxcomm runs compressed exchanges, measures what they save and shows
// the topology.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Each command's file adds it to rootCmd or benchCmd.
var rootCmd = &cobra.Command{
	Use:           "mxcomm",
	Short:         "Compressed collective communication",
	SilenceUsage:  true,
	SilenceErrors: true,
}

func main() {
	if build, ok := debug.ReadBuildInfo(); ok {
		rootCmd.Version = build.Main.Version
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal lets a command clean up; a second one ends it.
	context.AfterFunc(ctx, stop)
	if err := rootCmd.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "mxcomm:", strings.TrimPrefix(err.Error(), "mxcomm: "))
		os.Exit(1)
	}
}
