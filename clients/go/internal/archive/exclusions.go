package archive

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
)

// Exclusions says which of a directory's files to leave out. The zero value leaves out none.
//
// The last rule that matches a path decides, and one that begins with "!" takes it in. To Docker, a rule that
// matches a directory also matches all that is in it. Git judges each path by itself, and never looks into a
// directory that it leaves out.
type Exclusions struct {
	rules []rule
	asGit bool
}

type rule struct {
	glob            string
	expression      *regexp.Regexp
	includes        bool
	onlyDirectories bool
}

const noRule = -1

// DockerExclusions reads a .dockerignore. Every pattern counts from the root, so "*.md" leaves docs/a.md in.
func DockerExclusions(text string) (Exclusions, error) {
	var e Exclusions
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		if written := strings.TrimSpace(line); written != "" && line[0] != '#' {
			if err := e.add(written); err != nil {
				return Exclusions{}, err
			}
		}
	}
	return e, nil
}

// GitExclusions reads the lines of a .gitignore. A bare name matches at any depth, and one that ends in "/"
// matches only directories.
func GitExclusions(patterns []string) (Exclusions, error) {
	e := Exclusions{asGit: true}
	for _, text := range patterns {
		for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
			line = strings.TrimRight(line, "\r\n")
			written := strings.TrimRight(line, " ")
			if strings.HasSuffix(written, `\`) && written != line { // The first of the spaces was escaped.
				written += " "
			}
			if written != "" && written[0] != '#' {
				if err := e.add(written); err != nil {
					return Exclusions{}, err
				}
			}
		}
	}
	return e, nil
}

func (e *Exclusions) add(written string) error {
	pattern, includes := strings.CutPrefix(written, "!")
	if !e.asGit {
		pattern = strings.TrimSpace(pattern)
	}
	if pattern == "" {
		return errors.New(`the pattern "!" names nothing to include`)
	}
	glob := strings.TrimLeft(path.Clean(pattern), "/")
	if e.asGit && !strings.Contains(strings.TrimRight(pattern, "/"), "/") {
		glob = "**/" + glob
	}
	expression, err := compile(glob, e.asGit)
	if err != nil {
		return fmt.Errorf("the pattern %q is malformed: %w", written, err)
	}
	e.rules = append(e.rules, rule{glob, expression, includes, e.asGit && strings.HasSuffix(pattern, "/")})
	return nil
}

// decidingRule returns the place of the rule that decides about name, where inherited decided about its parent.
func (e Exclusions) decidingRule(name string, isDirectory bool, inherited int) int {
	if e.asGit {
		inherited = noRule
	}
	for place := len(e.rules) - 1; place > inherited; place-- {
		if rule := e.rules[place]; (isDirectory || !rule.onlyDirectories) && rule.expression.MatchString(name) {
			return place
		}
	}
	return inherited
}

func (e Exclusions) excludes(place int) bool { return place != noRule && !e.rules[place].includes }

// mayIncludeBelow says whether an excluded directory has to be read at all. It may be huge, or unreadable.
func (e Exclusions) mayIncludeBelow(directory string, place int) bool {
	return !e.asGit && slices.ContainsFunc(e.rules[place+1:], func(later rule) bool {
		return later.includes && reachesInto(later.glob, directory+"/")
	})
}

func reachesInto(glob, prefix string) bool {
	if !strings.Contains(glob, "**") && strings.Count(glob, "/") < strings.Count(prefix, "/") {
		return false
	}
	literal := glob[:strings.IndexAny(glob+"*", `*?[\`)]
	return strings.HasPrefix(literal, prefix) || strings.HasPrefix(prefix, literal)
}
