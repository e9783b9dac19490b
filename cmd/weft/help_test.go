package main

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// shellWord matches a word with its quotes, or one of the operators that end a command.
var shellWord = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s"'|;&<>])+|[|;&<>]`)

func visibleCommands(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, child := range cmd.Commands() {
		if child.IsAvailableCommand() {
			all = append(all, visibleCommands(child)...)
		}
	}
	return all
}

// weftCalls returns the arguments of every weft in some lines of shell, one behind a launcher or a pipe too.
func weftCalls(script string) (calls [][]string) {
	unquote := strings.NewReplacer(`"`, "", `'`, "")
	for line := range strings.Lines(strings.ReplaceAll(script, "\\\n", " ")) {
		words := shellWord.FindAllString(line, -1)
		if comment := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' }); comment >= 0 {
			words = words[:comment]
		}
		for at, word := range words {
			if path.Base(word) != "weft" {
				continue
			}
			args := []string{}
			for _, arg := range words[at+1:] {
				if slices.Contains([]string{"|", ";", "&", "<", ">"}, arg) {
					break
				}
				args = append(args, unquote.Replace(arg))
			}
			calls = append(calls, args)
		}
	}
	return calls
}

// parseOnly does what cobra does before it runs a command, and returns that command's path.
func parseOnly(args []string) (string, error) {
	cmd, rest, err := newRootCommand().Find(args)
	if err != nil {
		return "", err
	}
	cmd.InitDefaultHelpFlag()
	if err := cmd.ParseFlags(rest); err != nil {
		return "", err
	}
	operands := cmd.Flags().Args()
	for _, err := range []error{cmd.ValidateArgs(operands), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups()} {
		if err != nil {
			return "", err
		}
	}
	// A command with subcommands takes any operand, and so would take a misspelt one. Its own are lists of them.
	if cmd.HasAvailableSubCommands() && len(operands) > 0 {
		for name := range strings.SplitSeq(operands[0], ",") {
			if !slices.ContainsFunc(cmd.Commands(), func(child *cobra.Command) bool { return child.Name() == name }) {
				return "", fmt.Errorf("%s has no %q", cmd.CommandPath(), name)
			}
		}
	}
	return cmd.CommandPath(), nil
}

func TestHelpShowsExamplesThatParse(t *testing.T) {
	for _, cmd := range visibleCommands(newRootCommand()) {
		t.Run(cmd.CommandPath(), func(t *testing.T) {
			require.NotEmpty(t, cmd.Short)
			status, stdout, stderr := execute(t.Context(), strings.TrimPrefix(cmd.CommandPath(), "weft")+" --help")
			require.Zero(t, status, stderr)
			require.Contains(t, stdout, "Examples:\n"+cmd.Example)
			require.NotContains(t, stdout, workerCommandName)

			shown := false
			for _, args := range weftCalls(cmd.Example) {
				called, err := parseOnly(args)
				assert.NoError(t, err, "weft %s", strings.Join(args, " "))
				shown = shown || strings.HasPrefix(called+" ", cmd.CommandPath()+" ")
			}
			assert.True(t, shown, "no example calls this command")
		})
	}
}
