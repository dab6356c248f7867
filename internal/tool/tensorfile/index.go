package tensorfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxIndex = maxSafetensorsHeader // it lists what headers do, more briefly

// An indexEntry says which file holds a tensor of a sharded checkpoint.
type indexEntry struct{ tensor, shard string }

// isIndex tells a model.safetensors.index.json, under any name, from its head.
// A safetensors file can start with a brace too, as a byte of its header's length.
func isIndex(head []byte, base string) bool {
	suffix := strings.ToLower(filepath.Ext(base))
	if hasHeader(head) || isLFSPointer(head) || suffix == ".f32" || suffix == ".safetensors" {
		return false
	}
	text, _ := io.ReadAll(withoutBOM(bytes.NewReader(head)))
	return suffix == ".json" || bytes.HasPrefix(bytes.TrimSpace(text), []byte("{"))
}

func withoutBOM(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// openShards gives f the tensors that its index lists, in that order.
func (f *File) openShards(size int64) error {
	if size > maxIndex {
		return fmt.Errorf("it has %d bytes; the limit for a checkpoint's index is %d", size, maxIndex)
	}
	entries, err := parseIndex(io.NewSectionReader(f.file, 0, size))
	if err != nil {
		return err
	}
	opened, held := map[string]bool{}, map[indexEntry]Tensor{}
	for _, e := range entries {
		if !opened[e.shard] {
			// Links are followed: Hugging Face's cache is made of them. Cleaning
			// the path would go wrong after one.
			dir, _ := filepath.Split(f.path)
			shard, err := openWith(dir+e.shard, (*File).readHeaders)
			if errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("its shard %.200q is missing; the shards belong in the same folder", e.shard)
			} else if err != nil {
				return err
			}
			opened[e.shard], f.shards = true, append(f.shards, shard)
			for _, t := range shard.tensors {
				held[indexEntry{t.Name, e.shard}] = t
			}
		}
		t, ok := held[e]
		if !ok {
			return fmt.Errorf("it puts tensor %.200q in %q, which has none of that name", e.tensor, e.shard)
		}
		f.tensors = append(f.tensors, t)
	}
	return nil
}

func parseIndex(r io.Reader) ([]indexEntry, error) {
	text, err := io.ReadAll(withoutBOM(r))
	if err != nil {
		return nil, err
	}
	var index struct {
		WeightMap json.RawMessage `json:"weight_map"`
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, &index)); ok {
		return nil, fmt.Errorf("truncated or not JSON, at line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), syntax)
	}
	// Key by key, since a map would hide a repeated name and lose the order.
	dec := json.NewDecoder(bytes.NewReader(index.WeightMap))
	if open, _ := dec.Token(); open != json.Delim('{') {
		return nil, errors.New(`it is JSON, but lacks the object "weight_map" of a model.safetensors.index.json`)
	}
	var entries []indexEntry
	for seen := map[string]bool{}; dec.More(); {
		key, err := dec.Token()
		if err != nil {
			return nil, err
		}
		var e indexEntry
		e.tensor, _ = key.(string)
		switch err := dec.Decode(&e.shard); {
		case err != nil || e.shard == "":
			return nil, fmt.Errorf("tensor %.200q has no file name", e.tensor)
		case !filepath.IsLocal(e.shard):
			return nil, fmt.Errorf("it puts tensor %.200q in %.200q, outside its own folder", e.tensor, e.shard)
		case seen[e.tensor]:
			return nil, fmt.Errorf("two tensors are named %.200q", e.tensor)
		}
		e.shard, seen[e.tensor] = filepath.Clean(e.shard), true
		entries = append(entries, e)
	}
	return entries, nil
}
