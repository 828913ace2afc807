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

type field struct {
	key, value string
	unsaid     bool
}

type entry struct {
	level   slog.Level
	message string
	fields  []field
}

// String gives "message key=value" on one line.
func (e entry) String() string {
	var line strings.Builder
	line.WriteString(oneLine(e.message))
	for _, f := range e.fields {
		if f.unsaid {
			continue
		}
		value := oneLine(f.value)
		if f.value == "" || strings.ContainsAny(f.value, ` ="`) {
			value = strconv.QuoteToGraphic(f.value)
		}
		line.WriteString(" " + oneLine(f.key) + "=" + value)
	}
	return line.String()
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
	return func(e entry) error { return out.Output(0, e.level.String()+" "+e.String()) }
}

// toJournal hands what the journal does not take to otherwise.
func toJournal(send func(string, journal.Priority, map[string]string) error, otherwise func(entry) error) func(entry) error {
	return func(e entry) error {
		fields := map[string]string{"SYSLOG_IDENTIFIER": "stillproxy"}
		for _, f := range e.fields {
			if f.value != "" {
				fields[fieldName(f.key)] = f.value
			}
		}
		if send(e.String(), priority(e.level), fields) != nil {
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

// handler flattens slog's records into entries.
type handler struct {
	least  slog.Level
	write  func(entry) error
	group  string // ends in a dot unless empty
	fields []field
}

func (h handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.least }

func (h handler) Handle(_ context.Context, r slog.Record) error {
	fields := slices.Clip(h.fields)
	for a := range r.Attrs {
		fields = flatten(fields, h.group, a)
	}
	return h.write(entry{r.Level, r.Message, fields})
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.fields = flatten(slices.Clip(h.fields), h.group, attrs...)
	return h
}

func (h handler) WithGroup(name string) slog.Handler {
	h.group += name + "."
	return h
}

func flatten(fields []field, group string, attrs ...slog.Attr) []field {
	for _, a := range attrs {
		switch value := a.Value.Resolve(); {
		case value.Kind() == slog.KindGroup && a.Key == "":
			fields = flatten(fields, group, value.Group()...)
		case value.Kind() == slog.KindGroup:
			fields = flatten(fields, group+a.Key+".", value.Group()...)
		case a.Key != "":
			_, hidden := value.Any().(unsaid)
			fields = append(fields, field{group + a.Key, value.String(), hidden})
		}
	}
	return fields
}
