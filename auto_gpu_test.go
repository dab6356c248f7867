package mxcomm

import (
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func TestOpenGPUFollowsTheLocalRank(t *testing.T) {
	devices := drivertest.Setting(t, "devices")
	for _, c := range []struct {
		variables  string
		gpus, want int
	}{
		{"", 8, 0},
		{"LOCAL_RANK=5", 8, 5},
		{"RANK=13 LOCAL_RANK=1 WORLD_SIZE=16", 4, 1},
		{"RANK=6 WORLD_SIZE=8", 4, 2},
		{"SLURM_PROCID=9 SLURM_LOCALID=3 SLURM_NTASKS=12", 1, 0},
		{"OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_SIZE=12", 8, 3},
	} {
		t.Run(c.variables, func(t *testing.T) {
			for _, l := range launchers {
				t.Setenv(l.rank, "")
				t.Setenv(l.localRank, "")
			}
			for variable := range strings.FieldsSeq(c.variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			devices.Store(int64(c.gpus))
			device, err := OpenGPU("")
			if err != nil {
				t.Fatal(err)
			}
			if index := device.Index(); device.Close() != nil || index != c.want {
				t.Errorf("got GPU %d, want %d", index, c.want)
			}
		})
	}
	devices.Store(0)
	if _, err := OpenGPU("hip"); err == nil || !strings.Contains(err.Error(), "needs a GPU") {
		t.Errorf("with no GPU: %v", err)
	}
}
