package gpupeer

import (
	"fmt"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// Fault is why a link has failed.
type Fault struct {
	// Kind is that of a transport.Error.
	Kind string
	// Rank is the rank at fault.
	Rank   int
	Detail string
}

func (f *Fault) Error() string { return fmt.Sprintf("%s: rank %d: %s", f.Kind, f.Rank, f.Detail) }

// claim is a fault that one member (by) has found with another (of).
type claim struct {
	gpukernel.Finding
	by, of int
}

func late(c gpukernel.Cause) bool { return c == gpukernel.Unread || c == gpukernel.Unsent }

// blame picks the most telling fault among this rank's findings and its peers'
// notices. A member that was itself waiting is not to blame for being late.
func blame(members []int, own int, findings []gpukernel.Finding, notices []uint32, waited time.Duration) *Fault {
	var claims []claim
	for member, f := range findings {
		claims = append(claims, claim{f, own, member})
	}
	for member, notice := range notices {
		if of := int(notice & 0xFF); notice != 0 && of < len(members) {
			claims = append(claims, claim{gpukernel.Finding{Cause: gpukernel.Cause(notice >> 8)}, member, of})
		}
	}
	weight := func(c claim) int {
		switch said := gpukernel.Cause(notices[c.of] >> 8); {
		case c.Cause == 0 || c.Cause > gpukernel.Overlapped:
			return -1
		case late(c.Cause) && (c.of == own || late(said)):
			return 0
		case late(c.Cause) && said != 0: // That member did arrive in the end, so a silent one is more likely at fault.
			return 2*int(gpukernel.Unread) - 1
		}
		return 2 * int(c.Cause)
	}
	worst := claims[0]
	for _, c := range claims {
		if weight(c) > weight(worst) {
			worst = c
		}
	}
	return worst.fault(members[worst.by], members[worst.of], worst.by == own, waited)
}

// fault puts a claim into words. Only this rank's own claims have the expected and found numbers.
func (c claim) fault(by, of int, own bool, waited time.Duration) *Fault {
	within, numbers := "", ""
	if waited > 0 {
		within = fmt.Sprint(" within ", waited)
	}
	if own {
		numbers = fmt.Sprintf(": %d, not %d", c.Found, c.Expected)
	}
	switch c.Cause {
	case gpukernel.Unsent:
		return &Fault{"timeout", of, fmt.Sprintf("it did not write its data to the GPU of rank %d%s", by, within)}
	case gpukernel.Unread:
		return &Fault{"timeout", of, fmt.Sprintf("it did not take the data of rank %d%s", by, within)}
	case gpukernel.Unbalanced:
		return &Fault{"mismatch", by, "two ranks disagree on the shape of a split"}
	case gpukernel.BadLength:
		return &Fault{"mismatch", of, fmt.Sprintf("its split for rank %d has another number of bytes than that expects%s", by, numbers)}
	case gpukernel.BadStep:
		return &Fault{"corrupt", of, fmt.Sprintf("it wrote rank %d a wrong step number%s", by, numbers)}
	case gpukernel.OtherCall:
		return &Fault{"mismatch", of, fmt.Sprintf("its call differs from that of rank %d in the collective, a size, the codec or an option", by)}
	case gpukernel.Overlapped:
		return &Fault{"aborted", by, "two of its calls ran on the GPU at once: a graph's replay must be ordered with the group's other calls"}
	}
	return &Fault{"aborted", of, "it gave up"}
}
