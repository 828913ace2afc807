package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"stillproxy/internal/testing/lab"
)

// A screen does things in the lab and prints what happened. After the first error or an interrupt
// it does nothing more, so that a scene reads as a plain list of steps.
type screen struct {
	ctx    context.Context
	err    error
	scenes int
}

func (s *screen) stopped() bool {
	if s.err == nil {
		s.err = s.ctx.Err()
	}
	return s.err != nil
}

// do runs a step that prints nothing.
func (s *screen) do(step func() error) {
	if !s.stopped() {
		s.err = step()
	}
}

// await waits for a condition, or for an interrupt.
func (s *screen) await(check func() error) {
	s.do(func() error {
		return lab.Await(func() error {
			if s.ctx.Err() != nil {
				return nil
			}
			return check()
		})
	})
}

func (s *screen) title(text string) {
	if !s.stopped() {
		s.scenes++
		fmt.Printf("\n%d. %s\n", s.scenes, text)
	}
}

// say starts a paragraph.
func (s *screen) say(format string, args ...any) {
	if !s.stopped() {
		fmt.Println()
		s.print(fmt.Sprintf(format, args...))
	}
}

func (s *screen) print(text string) {
	for line := range strings.Lines(text) {
		if !s.stopped() {
			fmt.Println(strings.TrimRight("   "+line, " \n"))
		}
	}
}

// output prints what a host's program wrote, with its private directory left out of paths.
// The heading above a column of paths narrows by as much.
func (s *screen) output(h *lab.Host, text string) {
	dir := h.Path() + "/"
	s.print(strings.NewReplacer(dir, "", "SOURCE"+strings.Repeat(" ", len(dir)), "SOURCE").Replace(text))
}

// shell shows a command and its output.
func (s *screen) shell(h *lab.Host, script string) {
	s.do(func() error {
		s.say("%s# %s", h.Name, script)
		cmd := h.Command("sh", "-ec", script)
		cmd.Dir = h.Path()
		result := cmd.Result()
		s.output(h, result.Stdout)
		return result.Err
	})
}

// stillproxy shows a command that must end with the given exit status.
func (s *screen) stillproxy(h *lab.Host, command string, wantCode int) {
	s.do(func() error {
		s.say("%s# stillproxy %s", h.Name, command)
		result := h.Stillproxy(strings.Fields(command)...)
		s.output(h, result.Stdout+result.Stderr)
		if result.Code != wantCode {
			return fmt.Errorf("stillproxy %s: exit status %d, not %d: %v", command, result.Code, wantCode, result.Err)
		}
		return nil
	})
}

// connect shows one connection, which the named backend must answer, or none if it is "".
func (s *screen) connect(client *lab.Host, flow lab.Flow, backend string) {
	s.do(func() error {
		if backend == "" {
			flow = flow.Within(2 * time.Second)
		}
		answer := client.Ask(flow)
		met := strings.ToUpper(answer.String())
		if answer.Outcome == lab.Answered {
			met = fmt.Sprintf("answered by %s, which saw %s", answer.Backend, answer.Seen)
		}
		s.print(fmt.Sprintf("%-6s -> %-18s  %s", client.Name, flow.To, met))
		if answer.Backend != backend || backend == "" && answer.Outcome != lab.Timeout {
			return fmt.Errorf("%s to %s: %s is not what should happen", client.Name, flow, answer)
		}
		return nil
	})
}
