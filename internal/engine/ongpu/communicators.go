package ongpu

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
)

// communicators are a rank's NCCL communicators, by the plan.Level of the rounds that they carry.
//
// NCCL gives each peer of a communicator that spans hosts only as many channels as a
// network peer gets, and connects every pair that exchanges bytes. So a reduction in
// two levels uses one communicator for the rank's domain and one for its rail.
type communicators struct {
	// domains is nil if there is only the whole group's communicator.
	domains *plan.Domains
	// byLevel is nil at the levels that the route does not use.
	byLevel [plan.Rail + 1]*nccl.Comm
}

// place returns a rank's index in its communicator of a level, and that communicator's size.
func (c *communicators) place(level plan.Level, rank, ranks int) (index, size int) {
	if level == plan.Whole {
		return rank, ranks
	}
	return c.domains.Inner(level, rank)
}

// leader returns the rank with index 0 in a rank's communicator of a level.
func (c *communicators) leader(level plan.Level, rank, ranks int) int {
	if level == plan.Whole {
		return 0
	}
	// The ranks of a domain have the same index on their rails, and those of a rail the same in their domains.
	across := plan.Domain + plan.Rail - level
	own, _ := c.place(across, rank, ranks)
	for other := range ranks {
		index, _ := c.place(level, other, ranks)
		if theirs, _ := c.place(across, other, ranks); index == 0 && theirs == own {
			return other
		}
	}
	panic("a communicator has no first rank")
}

// join forms a communicator for each level, around the ids that their leaders share with
// the group. All ranks join the levels in one order, so no communicator waits for another.
func (d *direct) join(ctx context.Context, levels []plan.Level) error {
	const idBytes = len(nccl.ID{})
	link, c := d.core.Link(), &d.comms
	rank, ranks := link.Rank(), link.Size()
	own := make([]byte, len(levels)*idBytes)
	for i, level := range levels {
		if c.leader(level, rank, ranks) == rank {
			id, err := d.library.NewID()
			if err != nil {
				return err
			}
			copy(own[i*idBytes:], id[:])
		}
	}
	ids, err := d.core.Share(ctx, own)
	if err != nil {
		return err
	}
	for i, level := range levels {
		leader := c.leader(level, rank, ranks)
		if len(ids[leader]) != len(own) {
			return fmt.Errorf("rank %d shared %d bytes of ids, not %d", leader, len(ids[leader]), len(own))
		}
		index, size := c.place(level, rank, ranks)
		if c.byLevel[level], err = d.library.Join(d.context, nccl.ID(ids[leader][i*idBytes:]), index, size); err != nil {
			return err
		}
		if err := poll(ctx, link, c.byLevel[level].Idle); err != nil {
			return d.core.AbortAfterWait("connecting over "+d.name(), err)
		}
	}
	return nil
}

// asyncError returns the errors that NCCL has met in work on the device.
func (c *communicators) asyncError() (err error) {
	for _, comm := range c.byLevel {
		if comm != nil {
			_, failed := comm.Idle()
			err = errors.Join(err, failed)
		}
	}
	return err
}

// abort ends this rank's NCCL kernels and frees the communicators. It tells no other
// rank: each learns of a failure through the group's transport, and aborts its own.
//
// The aborts run at the same time. The communicators share a stream, and an abort waits
// for its own kernels, which may be queued behind one that only another abort ends.
func (c *communicators) abort() error {
	var errs [len(c.byLevel)]error
	var aborts sync.WaitGroup
	for level, comm := range c.byLevel {
		if comm != nil {
			aborts.Go(func() { errs[level] = comm.Abort() })
		}
	}
	aborts.Wait()
	return errors.Join(errs[:]...)
}

// destroy frees the communicators once their last bytes have left the host, which may
// be after the GPU has finished the sends. If a peer is gone or still busy, it aborts.
func (c *communicators) destroy() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	for _, comm := range c.byLevel {
		if comm != nil && (comm.Finalize() != nil || poll(ctx, nil, comm.Idle) != nil) {
			return c.abort()
		}
	}
	var err error
	for _, comm := range c.byLevel {
		if comm != nil {
			err = errors.Join(err, comm.Destroy())
		}
	}
	return err
}
