package topology

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	version      = 1
	maxFileBytes = 64 << 20
)

// fields is a Job without its methods.
type fields Job

type file struct {
	Version int `json:"version"`
	*fields
	// FP8 is for readers in other languages; it follows from the devices.
	FP8 string `json:"fp8"`
}

// MarshalJSON writes the job as a topology file, which carries a version.
func (j *Job) MarshalJSON() ([]byte, error) {
	f := fields(*j)
	f.Devices = append([]Device{}, f.Devices...) // [] rather than null
	f.Links = append([]Link{}, f.Links...)
	return json.Marshal(file{version, &f, j.FP8()})
}

// Load reads the topology file at path, as [Read] does.
func Load(path string) (*Job, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	j, err := Read(f)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return j, nil
}

// Read parses and connects a topology file of up to 64 MiB. Several in a row,
// as cat leaves them, are merged.
func Read(r io.Reader) (*Job, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("a topology file holds at most %d MiB", maxFileBytes>>20)
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	var parts []*Job
	for values := json.NewDecoder(bytes.NewReader(data)); ; {
		var value json.RawMessage
		if err := values.Decode(&value); errors.Is(err, io.EOF) {
			break
		} else if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			line := 1 + bytes.Count(data[:min(syntax.Offset, int64(len(data)))], []byte("\n"))
			return nil, fmt.Errorf("not JSON in UTF-8: line %d: %w", line, err)
		} else if err != nil {
			return nil, fmt.Errorf("the JSON is cut short: %w", err)
		}
		part, err := parse(value)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part)
	}
	switch len(parts) {
	case 0:
		return nil, errors.New("the topology file is empty")
	case 1:
		if err := parts[0].Connect(); err != nil {
			return nil, err
		}
		return parts[0], nil
	}
	return Merge(parts...)
}

func parse(value []byte) (*Job, error) {
	// The version comes first: a newer file's unknown fields are not the cause.
	var head struct{ Version *int }
	if json.Unmarshal(value, &head) != nil || head.Version == nil {
		return nil, fmt.Errorf(`not a topology file: want an object with "version": %d, as "mxcomm topology --json" writes`, version)
	}
	if *head.Version != version {
		return nil, fmt.Errorf("the topology file has version %d, and this mxcomm reads version %d", *head.Version, version)
	}
	var j Job
	strict := json.NewDecoder(bytes.NewReader(value))
	strict.DisallowUnknownFields()
	if err := strict.Decode(&file{fields: (*fields)(&j)}); err != nil {
		return nil, err
	}
	return &j, nil
}
