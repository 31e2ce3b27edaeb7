package archive

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var (
	symbolPattern = regexp.MustCompile(`(?s)^(?:\*\*+/?|\[\^?(?:\\.|[^\]\\])+\]|\\.|.)`)
	rangePattern  = regexp.MustCompile(`(?s)\\?(.)(?:-\\?(.))?`)
)

// compile turns a glob into an expression for whole paths.
func compile(glob string, asGit bool) (*regexp.Regexp, error) {
	var expression strings.Builder
	for after := glob; after != ""; {
		before, symbol := glob[:len(glob)-len(after)], symbolPattern.FindString(after)
		after = after[len(symbol):]
		switch {
		case strings.HasPrefix(symbol, "**"):
			hasSlash := strings.HasSuffix(symbol, "/")
			isWholeName := (before == "" || strings.HasSuffix(before, "/")) && (hasSlash || after == "")
			switch {
			case asGit && !isWholeName:
				expression.WriteString("[^/]*" + strings.TrimLeft(symbol, "*"))
			case hasSlash:
				expression.WriteString("(?:.*/)?")
			default:
				expression.WriteString(".*")
			}
		case symbol == "*":
			expression.WriteString("[^/]*")
		case symbol == "?":
			expression.WriteString("[^/]")
		case symbol == "[":
			return nil, errors.New("a [ is never closed")
		case symbol[0] == '[':
			class, err := characterClass(symbol[1:len(symbol)-1], asGit)
			if err != nil {
				return nil, err
			}
			expression.WriteString(class)
		case len(symbol) > 1 && symbol[0] == '\\':
			expression.WriteString(regexp.QuoteMeta(symbol[1:]))
		default:
			expression.WriteString(regexp.QuoteMeta(symbol))
		}
	}
	// An expression sees a byte that is not UTF-8 as U+FFFD.
	return regexp.Compile("(?s)^" + string([]rune(expression.String())) + "$")
}

// characterClass translates what stands between brackets. No class matches a slash.
func characterClass(members string, asGit bool) (string, error) {
	// No path has a NUL, which only keeps the class from being empty.
	class := []byte(`[\x00`)
	// To Git, but not to Docker, [!a] means [^a].
	if len(members) > 1 && (members[0] == '^' || asGit && members[0] == '!') {
		class, members = []byte("[^/"), members[1:]
	}
	for _, found := range rangePattern.FindAllStringSubmatch(members, -1) {
		ends := []rune(found[1] + found[2])
		low, high := ends[0], ends[len(ends)-1]
		if low > high {
			return "", fmt.Errorf("the range %s runs backwards", found[0])
		}
		for _, part := range [][2]rune{{low, min(high, '/'-1)}, {max(low, '/'+1), high}} {
			if part[0] <= part[1] {
				class = fmt.Appendf(class, `\x{%x}-\x{%x}`, part[0], part[1])
			}
		}
	}
	return string(class) + "]", nil
}
