package exchange

import (
	"archive/zip"
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
)

// A checkpoint is a zip archive without compression, whose checksums catch
// damage. It holds manifestName, and residual i as little-endian float32 in
// "i.f32".
const (
	checkpointVersion = 1
	manifestName      = "mxcomm-feedback.json"
)

type manifest struct {
	Version   int             `json:"version"`
	LossScale float32         `json:"loss_scale"`
	Residuals []manifestEntry `json:"residuals"`
}

type manifestEntry struct {
	Key       []byte  `json:"key"` // in base64, as a key need not be UTF-8
	LossScale float32 `json:"loss_scale"`
	Rank      int     `json:"rank"`
	Ranks     int     `json:"ranks"`
}

func valuesName(i int) string { return strconv.Itoa(i) + ".f32" }

// MarshalBinary returns a checkpoint.
func (f *Feedback) MarshalBinary() ([]byte, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	add := func(name string, data any) error {
		w, err := archive.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
		if err != nil {
			return err
		}
		return binary.Write(w, binary.LittleEndian, data)
	}
	m := manifest{Version: checkpointVersion, LossScale: cmp.Or(f.scale, 1)}
	for i, key := range slices.Sorted(maps.Keys(f.residuals)) {
		r := f.residuals[key]
		if r.OnDevice != nil {
			if err := r.OnDevice.Fetch(r.Values); err != nil {
				return nil, fmt.Errorf("saving the error feedback of %q: %w", key, err)
			}
		}
		if err := add(valuesName(i), r.Values); err != nil {
			return nil, err
		}
		m.Residuals = append(m.Residuals, manifestEntry{[]byte(key), r.scale, r.rank, r.ranks})
	}
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	err = cmp.Or(add(manifestName, text), archive.Close())
	return out.Bytes(), err
}

// UnmarshalBinary replaces the state with a checkpoint's, or leaves it as it is.
func (f *Feedback) UnmarshalBinary(data []byte) error {
	scale, residuals, err := readCheckpoint(data)
	if err != nil {
		return fmt.Errorf("loading error feedback: %w", err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, r := range residuals {
		r.owner = f
	}
	if err := f.replace(residuals); err != nil {
		return fmt.Errorf("loading error feedback: %w", err)
	}
	f.scale = scale
	return nil
}

func readCheckpoint(data []byte) (scale float32, residuals map[string]*Residual, err error) {
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		return 0, nil, fmt.Errorf("not a whole checkpoint: %w", err)
	}
	left := int64(len(data)) // nothing is compressed, so the members fit in this
	read := func(name string) ([]byte, error) {
		file, err := archive.Open(name)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		content, err := io.ReadAll(io.LimitReader(file, left))
		if left -= int64(len(content)); left == 0 {
			return nil, fmt.Errorf("%s holds more than the checkpoint does", name)
		}
		return content, err
	}
	text, err := read(manifestName)
	if err != nil {
		return 0, nil, err
	}
	var m manifest
	err = json.Unmarshal(text, &m)
	// Another version may have other fields, so its number is the better error.
	if m.Version != checkpointVersion {
		err = fmt.Errorf("the checkpoint has version %d, and this mxcomm reads version %d", m.Version, checkpointVersion)
	}
	if err != nil {
		return 0, nil, err
	}
	residuals = map[string]*Residual{}
	for i, entry := range m.Residuals {
		raw, err := read(valuesName(i))
		if err != nil {
			return 0, nil, fmt.Errorf("%q: %w", entry.Key, err)
		}
		if len(raw)%4 != 0 || entry.LossScale <= 0 || m.LossScale <= 0 {
			return 0, nil, fmt.Errorf("%q: %d bytes of float32 at loss scale %v, now %v", entry.Key, len(raw), entry.LossScale, m.LossScale)
		}
		r := &Residual{Values: make([]float32, len(raw)/4), scale: entry.LossScale, rank: entry.Rank, ranks: entry.Ranks}
		if _, err := binary.Decode(raw, binary.LittleEndian, r.Values); err != nil {
			return 0, nil, err
		}
		residuals[string(entry.Key)] = r
	}
	return m.LossScale, residuals, nil
}
