// Package jsonfile reads files that people may have edited: with a size limit, in any editor's encoding, and with
// errors that give the place.
package jsonfile

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"reflect"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ReadFile is ReadText for a file. Its errors leave it to the caller to name the path.
func ReadFile(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer func() { _ = file.Close() }()
	return ReadText(file, limit)
}

// ReadText returns UTF-8. The input is that, or UTF-16 with a byte order mark, and at most limit bytes: whole MiB.
func ReadText(r io.Reader, limit int) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if err != nil {
		return nil, err
	}
	if len(text) > limit {
		return nil, fmt.Errorf("it is larger than %d MiB", limit>>20)
	}
	text, _, err = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), text)
	return text, err
}

// Decode reads a file of one format, and refuses a key that is repeated or that T lacks. T has a "version"
// key, and a "format" key unless format is empty.
func Decode[T any](text []byte, format string, newest int, into *T) error {
	// These come first, since another format or version may have any other keys.
	var head struct {
		Format  string  `json:"format"`
		Version float64 `json:"version"`
	}
	switch err := json.Unmarshal(text, &head); {
	case err != nil:
		return explain(text, err)
	case format != "" && !strings.EqualFold(head.Format, format):
		return fmt.Errorf("its format is %.40q: want %q", head.Format, format)
	case head.Version > float64(newest):
		return fmt.Errorf("it has version %v, and this Weft reads up to %d: use a newer Weft", head.Version, newest)
	case head.Version < 1 || head.Version != math.Trunc(head.Version):
		return errors.New("it has no valid version")
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber() // Unmarshal reports a number that is out of range, with its key.
	if err := checkKeys(text, decoder, reflect.TypeFor[T]()); err != nil {
		return err
	}
	return explain(text, json.Unmarshal(text, into))
}

// checkKeys walks one value of type t, whose syntax has been checked. Unmarshal would keep the last of two equal keys,
// and cannot say where an unknown one is.
func checkKeys(text []byte, decoder *json.Decoder, t reflect.Type) error {
	open, err := decoder.Token()
	if _, nested := open.(json.Delim); !nested {
		return err
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	inner := reflect.TypeFor[any]()
	if t.Kind() == reflect.Slice || t.Kind() == reflect.Array || t.Kind() == reflect.Map {
		inner = t.Elem()
	}
	for seen := map[string]bool{}; decoder.More(); {
		if start := nextToken(text, decoder); open == json.Delim('{') {
			token, _ := decoder.Token()
			key, _ := token.(string)
			if t.Kind() == reflect.Struct {
				if key, inner, err = findField(t, key); err != nil {
					return At(text, start, err)
				}
			}
			if seen[key] {
				return At(text, start, fmt.Errorf("key %.64q is given twice", key))
			}
			seen[key] = true
		}
		if err := checkKeys(text, decoder, inner); err != nil {
			return err
		}
	}
	_, err = decoder.Token()
	return err
}

// findField returns the usual spelling and the type of the field that a key names, in any case.
func findField(t reflect.Type, key string) (string, reflect.Type, error) {
	var names []string
	for _, field := range reflect.VisibleFields(t) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name = cmp.Or(name, field.Name); field.IsExported() && !field.Anonymous && name != "-" {
			if strings.EqualFold(name, key) {
				return name, field.Type, nil
			}
			names = append(names, name)
		}
	}
	return "", nil, fmt.Errorf("unknown key %.64q: want one of %s", key, strings.Join(names, ", "))
}

func explain(text []byte, err error) error {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return At(text, syntax.Offset, err)
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return At(text, mistyped.Offset, fmt.Errorf("%s: want %s, not %.64s", cmp.Or(mistyped.Field, "the file"), mistyped.Type.Kind(), mistyped.Value))
	}
	return err
}

// Locate adds to an error the line and column of a value that has been decoded, and its path, such as "rows[2].bytes".
// A key that is missing is placed at the end of its object.
func Locate(text []byte, path string, err error) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	for step := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '.' || r == '[' || r == ']' }) {
		open, _ := decoder.Token()
		for index := 0; decoder.More(); index++ {
			var key json.Token = index
			if open == json.Delim('{') {
				key, _ = decoder.Token()
			}
			if strings.EqualFold(fmt.Sprint(key), step) || decoder.Decode(new(json.RawMessage)) != nil {
				break
			}
		}
	}
	if path != "" {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return At(text, nextToken(text, decoder), err)
}

// nextToken returns how many bytes there are up to and including the first of the next token.
func nextToken(text []byte, decoder *json.Decoder) int64 {
	return int64(1 + len(text) - len(bytes.TrimLeft(text[decoder.InputOffset():], " \t\r\n,:")))
}

// At adds to an error the line and column of the last of so many bytes.
func At(text []byte, read int64, err error) error {
	before := text[:min(max(read-1, 0), int64(len(text)))]
	return fmt.Errorf("line %d, column %d: %w", 1+bytes.Count(before, []byte("\n")), len(before)-bytes.LastIndexByte(before, '\n'), err)
}
