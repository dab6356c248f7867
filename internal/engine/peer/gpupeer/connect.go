package gpupeer

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Group describes the ranks that connect.
type Group struct {
	Rank, Ranks int
	// The ranks of a domain map each other's memory.
	Domains *plan.Domains
	// Share returns every rank's data, in rank order.
	Share func(data []byte) ([][]byte, error)
}

// rankInfo is what a rank tells the others. Each step of Connect fills in more of it.
type rankInfo struct {
	Host, Process, GPU string
	Window             driver.Handle
	// Segment is the address of the members' shared host memory. The first member sets it.
	Segment string
	Error   string
}

var processID = rand.Text()

// hostID is the same in all containers of a host, since many hosts have IPC but no fabric handles.
func hostID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id) + Tuning.Host
}

// Connect maps the memory of this rank's domain, and tests every pair. All ranks
// of the group call it together, and if one cannot, all get its reason.
func Connect(d *gpucodec.Device, g Group) (*Link, error) {
	members := Members(g.Domains, g.Rank, g.Ranks)
	h := handshake{Link: newLink(d, members, slices.Index(members, g.Rank), g.Ranks), share: g.Share}
	h.info = rankInfo{Host: hostID(), Process: processID, GPU: h.context.UUID}
	for _, step := range []func() error{freeUnmappedWindows, h.exportWindow, h.importWindows, h.selfTest} {
		if err := h.shareOutcome(h.context.BesideCapture(step)); err != nil {
			return nil, errors.Join(err, h.context.BesideCapture(h.free))
		}
	}
	return h.Link, nil
}

// handshake is the state of a link that is connecting.
type handshake struct {
	*Link
	share func([]byte) ([][]byte, error)
	info  rankInfo
	// memberInfo is what each member said after the last step.
	memberInfo []rankInfo
	// fabric is set if the members are on several hosts, and sharedGPU if two of them use one GPU.
	fabric, sharedGPU bool
}

// shareOutcome exchanges the ranks' info after a step, and returns an error if the step failed on any rank.
func (h *handshake) shareOutcome(outcome error) error {
	if outcome != nil {
		h.info.Error = outcome.Error()
	}
	own, err := json.Marshal(h.info)
	if err != nil {
		return err
	}
	all, err := h.share(own)
	if err != nil {
		return err
	}
	h.memberInfo = nil
	for rank, data := range all {
		var info rankInfo
		if err := json.Unmarshal(data, &info); err != nil {
			return fmt.Errorf("rank %d is not connecting peer memory: %w", rank, err)
		}
		if info.Error != "" {
			return fmt.Errorf("peer memory was asked for, and cannot work on rank %d: %s", rank, info.Error)
		}
		if slices.Contains(h.members, rank) {
			h.memberInfo = append(h.memberInfo, info)
		}
	}
	return nil
}

// exportWindow allocates this rank's window. On one host, the first member also creates the segment.
func (h *handshake) exportWindow() (err error) {
	gpus := map[string]bool{}
	for member, info := range h.memberInfo {
		if member != h.own && info.Process == processID {
			return fmt.Errorf("rank %d is in the same process, and each rank needs its own", h.members[member])
		}
		h.fabric, gpus[info.GPU] = h.fabric || info.Host != h.info.Host, true
	}
	h.sharedGPU = len(gpus) < len(h.members)
	if h.info.Window, err = h.allocate(h.fabric); err != nil {
		return err
	}
	if h.own == 0 && len(h.members) > 1 && !h.fabric {
		if h.segment, err = shm.Create(wakeFlagBytes(len(h.members))); err != nil {
			return err
		}
		h.info.Segment = h.segment.Address()
	}
	return nil
}

// importWindows maps the other members' windows. It takes this rank's lock on the
// segment first, so that no member frees a window while this rank has it mapped.
func (h *handshake) importWindows() (err error) {
	if address := h.memberInfo[0].Segment; address != "" && h.own != 0 {
		if h.segment, err = shm.Open(address, wakeFlagBytes(len(h.members)), h.own); err != nil {
			return fmt.Errorf("the ranks of a host must share host memory too, as one user in one container: %w", err)
		}
	}
	for member, info := range h.memberInfo {
		if member == h.own {
			continue
		}
		if h.windows[member], err = h.context.Import(info.Window, h.size(), h.fabric); err != nil {
			if !h.fabric {
				err = fmt.Errorf("%w; the two GPUs need a direct link, and each process must see both, in one container", err)
			}
			return fmt.Errorf("its %s cannot map the memory of rank %d on %s: %w", h.info.GPU, h.members[member], info.GPU, err)
		}
	}
	if h.sharedGPU && !h.fabric && h.context.Platform == driver.CUDA && !Tuning.Spin {
		if h.wake, err = registerWakeFlags(h.context, len(h.members), h.segment.Bytes()); err != nil {
			return err
		}
		h.wake.set(false) // No member posts before all have finished this step.
	}
	return h.start(func(member int) (control, window uintptr) {
		return h.windows[member].Addr, h.windows[member].Addr + controlBytes
	})
}
