package sandkeeper

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"
)

// Never stands for "not at all" in the durations whose zero value means the default.
const Never time.Duration = -1

func orDefaults[T any](options *T) T {
	if options == nil {
		return *new(T)
	}
	return *options
}

// idOrNew chooses an id before the first attempt, so that a retry finds what that attempt made.
func idOrNew(id string) string {
	if id == "" {
		return newID()
	}
	return id
}

func newID() string { return strings.ToLower(rand.Text()[:16]) }

// duration leaves the field unset for zero. The API's own zero is [Never].
func duration(value time.Duration) *durationpb.Duration {
	switch value {
	case 0:
		return nil
	case Never:
		return durationpb.New(0)
	}
	return durationpb.New(value)
}

// clamped keeps a number that is too large for its field from wrapping round to one that the server accepts.
func clamped(number int) int32 { return int32(max(min(number, math.MaxInt32), math.MinInt32)) }

// remotePath writes a byte that is not UTF-8 as the API does: U+FFFD and two hex digits.
func remotePath(path string) string {
	var encoded strings.Builder
	for len(path) > 0 {
		character, size := utf8.DecodeRuneInString(path)
		encoded.WriteRune(character)
		if character == utf8.RuneError && size == 1 {
			fmt.Fprintf(&encoded, "%02X", path[0])
		}
		path = path[size:]
	}
	return encoded.String()
}

var specialBits = map[fs.FileMode]uint32{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000}

// unixMode leaves the field unset for zero.
func unixMode(mode fs.FileMode) *uint32 {
	if mode == 0 {
		return nil
	}
	bits := uint32(mode & 0o7777)
	for flag, bit := range specialBits {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return &bits
}

func fileMode(bits uint32) fs.FileMode {
	mode := fs.FileMode(bits).Perm()
	for flag, bit := range specialBits {
		if bits&bit != 0 {
			mode |= flag
		}
	}
	return mode
}
