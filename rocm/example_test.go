package rocm_test

import (
	"errors"
	"fmt"

	"github.com/mxcomm/mxcomm/rocm"
	"github.com/mxcomm/mxcomm/topology"
)

func ExampleProbe() {
	devices, err := rocm.Probe()
	switch {
	case errors.Is(err, topology.ErrAbsent):
		fmt.Println("no AMD GPU:", err)
	case err != nil:
		fmt.Println("the list may be incomplete:", err)
	}
	for _, d := range devices {
		fmt.Println(d.Index, d.Name, d.Arch, d.PCI)
	}
}
