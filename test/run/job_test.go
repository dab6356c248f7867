package run

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
)

// job starts one command a rank, the last rank first, and returns what each
// printed and how many failed.
func job(t *testing.T, size int, commands ...[]string) (outputs []string, failed int) {
	port := must(launch.FreePort())
	outputs = make([]string, len(commands))
	errs := make([]error, len(commands))
	var ranks sync.WaitGroup
	for rank := len(commands) - 1; rank >= 0; rank-- {
		cmd := exec.CommandContext(t.Context(), commands[rank][0], commands[rank][1:]...)
		cmd.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), "MASTER_ADDR=localhost", fmt.Sprint("MASTER_PORT=", port))
		ranks.Go(func() {
			var output []byte
			output, errs[rank] = cmd.CombinedOutput()
			outputs[rank] = string(output)
		})
	}
	ranks.Wait()
	for _, err := range errs {
		if err != nil {
			failed++
		}
	}
	return outputs, failed
}

func rank(args ...string) []string {
	return append([]string{clitest.Path, "run", "--batch", "3,5", "--dims", "16,32"}, args...)
}

func TestEachRankReportsItsOwnBytes(t *testing.T) {
	outputs, _ := job(t, 2, rank("--json", "--steps", "1"), rank("--json", "--steps", "1"))
	for i, output := range outputs {
		var r report
		if err := json.Unmarshal([]byte(output), &r); err != nil || *r.Rank != i || r.Raw != 4*(5*16+3*32) {
			t.Errorf("rank %d: %v\n%s", i, err, output)
		}
	}
}

func TestFaultsReachEveryRank(t *testing.T) {
	ours, theirs := save(t, grouptest.Gaussian(1, 8*48)), save(t, grouptest.Gaussian(2, 8*48))
	for _, c := range []struct {
		ranks [][]string
		words []string
	}{
		{[][]string{rank(), rank("--dims", "32,16")}, []string{"dims [16 32]", "dims [32 16]"}},
		{[][]string{rank(), rank("--backward", "bf16")}, []string{"codec mx4:16", "codec bf16"}},
		{[][]string{rank(), rank("--steps", "6")}, []string{"is barrier", "is pooled forward"}},
		{[][]string{rank(), rank("--dims", "1,2,3")}, []string{"rank 1", "--dims has 3 entries"}},
		{[][]string{rank("--input", ours), rank("--input", theirs)}, []string{"are not what a round trip"}},
		{[][]string{rank("--timeout", "1s")}, []string{"rank 1"}},
	} {
		outputs, failed := job(t, 2, c.ranks...)
		for _, output := range outputs {
			for _, word := range c.words {
				if failed != len(outputs) || !strings.Contains(output, word) {
					t.Errorf("%d ranks failed; want all, with %q in\n%s", failed, word, output)
				}
			}
		}
	}
}

func example(t *testing.T, name string) string {
	path := filepath.Join(t.TempDir(), name)
	if output, err := exec.Command("go", "build", "-o", path, "../../examples/"+name).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return path
}

func TestMultinodeExampleSavesBytes(t *testing.T) {
	command := []string{example(t, "multinode"), "-batch", "2048", "-steps", "2"}
	outputs, failed := job(t, 2, command, command)
	if failed > 0 || !strings.Contains(outputs[1], "for 32 MiB of float32: 6.7") {
		t.Errorf("got %q", outputs)
	}
}

func TestDataParallelExampleLearns(t *testing.T) {
	command := []string{example(t, "dataparallel")}
	outputs, failed := job(t, 2, command, command)
	_, last, _ := strings.Cut(outputs[0], "step 300: loss")
	var loss float64
	if _, err := fmt.Sscan(last, &loss); failed > 0 || err != nil || !(loss < 0.012) {
		t.Errorf("the noise alone gives a loss of 0.01; got %q", outputs)
	}
}
