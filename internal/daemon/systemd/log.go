package systemd

import (
	"context"
	"io"
	"log"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/coreos/go-systemd/v22/journal"
	"golang.org/x/sys/unix"
)

// Logger returns the daemon's log. Under systemd it writes journal entries, in
// which an attribute such as "service" is also the field STILLPROXY_SERVICE.
// Elsewhere it writes a line for each entry to standard error.
func Logger(verbose bool) *slog.Logger {
	h := handler{least: slog.LevelInfo, write: toText(os.Stderr)}
	if verbose {
		h.least = slog.LevelDebug
	}
	if stderrIsJournal() {
		h.write = toJournal(journal.Send, h.write)
	}
	return slog.New(h)
}

func stderrIsJournal() bool {
	if is, _ := journal.StderrIsJournalStream(); is {
		return true
	}
	// systemd sets JOURNAL_STREAM only from version 231.
	peer, _ := unix.Getpeername(unix.Stderr)
	socket, ok := peer.(*unix.SockaddrUnix)
	return ok && socket.Name == "/run/systemd/journal/stdout"
}

// Field is an attribute for what the message already says, such as its file. It
// becomes a journal field to search by, and is left out of the text.
func Field(key, value string) slog.Attr { return slog.Any(key, unsaid(value)) }

type unsaid string

type entry struct {
	level  slog.Level
	text   string            // "message key=value", on one line
	fields map[string]string // for the journal
}

// oneLine quotes text that could start a new line or steer a terminal.
func oneLine(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

func toText(w io.Writer) func(entry) error {
	out := log.New(w, "", log.LstdFlags|log.Lmicroseconds)
	return func(e entry) error { return out.Output(0, e.level.String()+" "+e.text) }
}

// toJournal hands what the journal does not take to otherwise.
func toJournal(send func(string, journal.Priority, map[string]string) error, otherwise func(entry) error) func(entry) error {
	return func(e entry) error {
		if send(e.text, priority(e.level), e.fields) != nil {
			return otherwise(e)
		}
		return nil
	}
}

// fieldName has a prefix so that no attribute can stand for MESSAGE or PRIORITY.
func fieldName(key string) string {
	return "STILLPROXY_" + strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToUpper(key))
}

func priority(level slog.Level) journal.Priority {
	switch {
	case level >= slog.LevelError:
		return journal.PriErr
	case level >= slog.LevelWarn:
		return journal.PriWarning
	case level >= slog.LevelInfo:
		return journal.PriInfo
	}
	return journal.PriDebug
}

// handler makes entries of slog's records.
type handler struct {
	least slog.Level
	write func(entry) error
	with  []func(slog.Handler) slog.Handler // the calls of WithAttrs and WithGroup
}

func (h handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.least }

// Handle has slog spell the attributes, and notes each one as it goes by.
func (h handler) Handle(ctx context.Context, r slog.Record) error {
	var text strings.Builder
	fields := map[string]string{"SYSLOG_IDENTIFIER": "stillproxy"}
	var speller slog.Handler = slog.NewTextHandler(&text, &slog.HandlerOptions{ReplaceAttr: func(groups []string, a slog.Attr) slog.Attr {
		if len(groups) == 0 && (a.Key == slog.TimeKey || a.Key == slog.LevelKey || a.Key == slog.MessageKey) {
			return slog.Attr{}
		}
		if value := a.Value.String(); value != "" {
			fields[fieldName(strings.Join(append(slices.Clip(groups), a.Key), "."))] = value
		}
		if _, hidden := a.Value.Any().(unsaid); hidden {
			return slog.Attr{}
		}
		return a
	}})
	for _, with := range h.with {
		speller = with(speller)
	}
	_ = speller.Handle(ctx, r) // a Builder takes everything
	return h.write(entry{r.Level, strings.TrimSpace(oneLine(r.Message) + " " + text.String()), fields})
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.with = append(slices.Clip(h.with), func(next slog.Handler) slog.Handler { return next.WithAttrs(attrs) })
	return h
}

func (h handler) WithGroup(name string) slog.Handler {
	h.with = append(slices.Clip(h.with), func(next slog.Handler) slog.Handler { return next.WithGroup(name) })
	return h
}
