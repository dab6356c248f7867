package peer

import "github.com/mxcomm/mxcomm/internal/engine/plan"

// Script is a plan at fixed addresses, whose messages between members go through their windows.
type Script struct {
	// Steps has one step for each of the plan's.
	Steps []Step
	// Bytes counts what the script writes to other members' windows.
	Bytes int
}

// Step is done in this order: Await on the outer link, Arrive, Compute, Start on
// the outer link, Depart.
type Step struct {
	// Await and Start are the plan's rounds, with only the messages of ranks that are not members.
	Await, Start *plan.Round

	arrive, compute, depart actions
}

// Arrive holds later work back until the members' part of the awaited round has arrived.
func (s *Step) Arrive(m Medium) error { return s.arrive.do(m) }

// Compute runs the step's ops.
func (s *Step) Compute(m Medium) error { return s.compute.do(m) }

// Depart sends the members their part of the round that starts.
func (s *Step) Depart(m Medium) error { return s.depart.do(m) }

// Outer moves the messages of ranks that are not members, as a plan.Runner would.
type Outer interface {
	Start(*plan.Round) error
	Await(*plan.Round) error
}

// Run takes all steps. The outer link may be nil if all ranks are members.
func (s *Script) Run(m Medium, outer Outer) (err error) {
	for i := 0; i < len(s.Steps) && err == nil; i++ {
		err = s.Steps[i].run(m, outer)
	}
	return err
}

func (s *Step) run(m Medium, outer Outer) error {
	if outer != nil && s.Await != nil {
		if err := outer.Await(s.Await); err != nil {
			return err
		}
	}
	if err := s.Arrive(m); err != nil {
		return err
	}
	if err := s.Compute(m); err != nil {
		return err
	}
	if outer != nil && s.Start != nil {
		if err := outer.Start(s.Start); err != nil {
			return err
		}
	}
	return s.Depart(m)
}

// actionKind names a method of Medium.
type actionKind uint8

const (
	acquire actionKind = iota
	post
	await
	release
	copyBytes
	runOp
)

// action is one call of a Medium.
type action struct {
	kind   actionKind
	first  bool
	mail   []Mail
	copies []Copy
	op     *plan.Op
}

type actions []action

// signal adds an action on some cells, unless there are none.
func (list *actions) signal(kind actionKind, mail []Mail, first bool) {
	if len(mail) > 0 {
		*list = append(*list, action{kind: kind, mail: mail, first: first})
	}
}

func (list *actions) copy(copies []Copy) {
	if len(copies) > 0 {
		*list = append(*list, action{kind: copyBytes, copies: copies})
	}
}

func (list actions) do(m Medium) (err error) {
	for i := 0; i < len(list) && err == nil; i++ {
		switch a := &list[i]; a.kind {
		case acquire:
			err = m.Acquire(a.mail)
		case post:
			err = m.Post(a.mail, a.first)
		case await:
			err = m.Await(a.mail, a.first)
		case release:
			err = m.Release(a.mail)
		case copyBytes:
			err = m.Copy(a.copies)
		case runOp:
			err = m.Run(a.op)
		}
	}
	return err
}
