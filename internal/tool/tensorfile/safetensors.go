package tensorfile

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
)

const maxSafetensorsHeader = 100_000_000 // the format's own limit

var safetensorsTypes = map[string]struct {
	name  string
	width int64
}{
	"F16": {"float16", 2}, "BF16": {"bfloat16", 2}, "F32": {"float32", 4}, "F64": {"float64", 8},
	"I8": {"int8", 1}, "I16": {"int16", 2}, "I32": {"int32", 4}, "I64": {"int64", 8},
	"U8": {"uint8", 1}, "U16": {"uint16", 2}, "U32": {"uint32", 4}, "U64": {"uint64", 8},
	"BOOL": {"bool", 1}, "C64": {"complex64", 8},
}

// isSafetensors stands in for the magic number that the format lacks: a
// small length, then a JSON object.
func isSafetensors(head []byte) bool {
	if len(head) < 10 || head[8] != '{' || (head[9] != '"' && head[9] != '}') {
		return false
	}
	length := binary.LittleEndian.Uint64(head)
	return length >= 2 && length <= maxSafetensorsHeader
}

func parseSafetensors(r io.ReaderAt, size int64) ([]Tensor, error) {
	var length uint64
	if err := binary.Read(io.NewSectionReader(r, 0, size), binary.LittleEndian, &length); err != nil {
		return nil, fmt.Errorf("truncated inside the safetensors header: %w", err)
	}
	if length > uint64(size-8) {
		return nil, fmt.Errorf("truncated or not safetensors: the header claims to be %d bytes long, and the file holds %d", length, size)
	}
	if length > maxSafetensorsHeader {
		return nil, fmt.Errorf("the safetensors header is %d bytes long; the limit is %d", length, maxSafetensorsHeader)
	}
	tensors, err := readSafetensorsHeader(json.NewDecoder(io.NewSectionReader(r, 8, int64(length))))
	if err != nil {
		return nil, fmt.Errorf("bad safetensors header: %w", err)
	}

	// The tensors must tile the rest of the file.
	slices.SortStableFunc(tensors, func(a, b Tensor) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.Bytes, b.Bytes))
	})
	data, end := 8+int64(length), int64(0)
	for i, t := range tensors {
		if t.start != end {
			return nil, fmt.Errorf("tensor %q starts at byte %d of the data, where %d was expected", t.Name, t.start, end)
		}
		if end += t.Bytes; end > size-data {
			return nil, fmt.Errorf("truncated: the header claims that tensor %q ends at byte %d of the data, and the file holds %d", t.Name, end, size-data)
		}
		tensors[i].start += data
	}
	if end < size-data {
		return nil, fmt.Errorf("%d bytes follow the last tensor", size-data-end)
	}
	return tensors, checkNames(tensors)
}

// readSafetensorsHeader goes key by key, since a map would hide a repeated name.
func readSafetensorsHeader(dec *json.Decoder) ([]Tensor, error) {
	if open, err := dec.Token(); err != nil || open != json.Delim('{') {
		return nil, errors.New("it is not a JSON object")
	}
	var tensors []Tensor
	for dec.More() {
		key, err := dec.Token()
		if err != nil {
			return nil, err
		}
		name, _ := key.(string)
		if name == "__metadata__" {
			if err := dec.Decode(&struct{}{}); err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
			continue
		}
		t, err := readSafetensorsEntry(dec, name)
		if err != nil {
			return nil, fmt.Errorf("tensor %.200q: %w", name, err)
		}
		tensors = append(tensors, t)
	}
	if _, err := dec.Token(); err != nil {
		return nil, fmt.Errorf("the JSON object is not closed: %w", err)
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return nil, errors.New("something follows the JSON object")
	}
	return tensors, nil
}

func readSafetensorsEntry(dec *json.Decoder, name string) (Tensor, error) {
	var entry struct {
		DType   string  `json:"dtype"`
		Shape   []int   `json:"shape"`
		Offsets []int64 `json:"data_offsets"`
	}
	if err := dec.Decode(&entry); err != nil {
		return Tensor{}, err
	}
	if entry.DType == "" || entry.Shape == nil || len(entry.Offsets) != 2 || entry.Offsets[0] < 0 || entry.Offsets[1] < entry.Offsets[0] {
		return Tensor{}, errors.New("it lacks a valid dtype, shape or data_offsets")
	}
	n, err := count(entry.Shape)
	if err != nil {
		return Tensor{}, err
	}
	t := Tensor{Name: name, Shape: entry.Shape, DType: fmt.Sprintf("%.20q", entry.DType), start: entry.Offsets[0], Bytes: entry.Offsets[1] - entry.Offsets[0]}
	if known, ok := safetensorsTypes[entry.DType]; ok {
		t.DType = known.name
		if n*known.width != t.Bytes {
			return Tensor{}, fmt.Errorf("its shape claims %d bytes (%s %v), and its data_offsets hold %d", n*known.width, t.DType, t.Shape, t.Bytes)
		}
	}
	t.setElement(false)
	return t, nil
}
