package main

/*
#include <stdlib.h>
#include "engine.h"

static const char *ask(mxcomm_ask callback, const char *question, const char *text) { return callback(question, text); }
*/
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// callerRanks is a PyTorch process group, which answers these questions:
//
//	share     every rank's text, as a JSON list
//	describe  what `mxcomm topology --part` prints; or "!" and why not
//	exchange  nothing, once it has swapped the float32 values that the text lists
//	log       nothing
type callerRanks struct {
	rank, size int
	at         place
	callback   C.mxcomm_ask
}

func (r *callerRanks) resolve(resolver *auto.Resolver, name string) (plan.Policy, error) {
	resolver.Logger = r.logger()
	return resolver.Resolve(context.Background(), r, name)
}

func (r *callerRanks) domains(stated string) (*plan.Domains, error) {
	return auto.Domains(context.Background(), r, r.place(stated), r.logger())
}

func (r *callerRanks) label(stated string, probe bool) string {
	return r.place(stated).Label(context.Background(), r, probe, r.logger())
}

func (r *callerRanks) place(stated string) auto.Place {
	place := auto.Place{Stated: stated, OnGPU: r.at.platform != 0}
	if place.OnGPU {
		place.HostLabel = getenv("NCCL_HOSTID")
	}
	return place
}

func (r *callerRanks) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(r, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey || a.Key == slog.LevelKey { // Python's logger has its own.
			return slog.Attr{}
		}
		return a
	}}))
}

func getenv(name string) string {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(C.getenv(text))
}

func (r *callerRanks) ask(question, text string) (string, error) {
	q, t := C.CString(question), C.CString(text)
	defer C.free(unsafe.Pointer(q))
	defer C.free(unsafe.Pointer(t))
	answer := C.ask(r.callback, q, t)
	if answer == nil {
		return "", errors.New("the caller could not " + question)
	}
	return C.GoString(answer), nil
}

func (r *callerRanks) Write(line []byte) (int, error) {
	_, err := r.ask("log", strings.TrimSpace(string(line)))
	return len(line), err
}

func (r *callerRanks) Rank() int    { return r.rank }
func (r *callerRanks) Size() int    { return r.size }
func (r *callerRanks) Kind() string { return fmt.Sprint(r.at.platform) }

// Share spreads an error too, so that all ranks stop at the same point and the group stays usable.
func (r *callerRanks) Share(_ context.Context, data []byte, failure error) ([][]byte, error) {
	type outcome struct {
		Data  []byte
		Error string
	}
	own := outcome{Data: data}
	if failure != nil {
		own.Error = failure.Error()
	}
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	answer, err := r.ask("share", string(text))
	if err != nil {
		return nil, err
	}
	var outcomes []outcome
	if err := json.Unmarshal([]byte(answer), &outcomes); err != nil {
		return nil, err
	}
	all := make([][]byte, len(outcomes))
	for rank, o := range outcomes {
		if all[rank] = o.Data; o.Error != "" {
			return nil, fmt.Errorf("choosing a codec failed on rank %d: %s", rank, o.Error)
		}
	}
	return all, nil
}

func (r *callerRanks) Describe() (*topology.Job, error) {
	answer, err := r.ask("describe", "")
	if why, failed := strings.CutPrefix(answer, "!"); failed {
		err = errors.New(why)
	}
	if err != nil {
		return nil, err
	}
	return topology.Read(strings.NewReader(answer))
}

func (r *callerRanks) TimeCodecs(ctx context.Context, codecs []topology.Codec) error {
	gpu, err := r.at.orHost()
	switch {
	case err != nil:
		return err
	case gpu != nil:
		return survey.TimeGPU(ctx, gpu, codecs)
	}
	return survey.TimeCPU(ctx, codecs)
}

func (r *callerRanks) Exchange(_ context.Context, values []int) error {
	text, err := json.Marshal(values)
	if err == nil {
		_, err = r.ask("exchange", string(text))
	}
	return err
}
