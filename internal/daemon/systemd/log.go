package systemd

import (
	"context"
	"log"
	"log/slog"
	"os"
	"slices"
	"strings"

	"stillproxy/internal/conditions"

	"github.com/coreos/go-systemd/v22/journal"
	"golang.org/x/sys/unix"
)

// Logger returns the daemon's log. Under systemd it writes journal entries, in
// which an attribute such as "service" is also the field STILLPROXY_SERVICE.
// Elsewhere it writes a line for each entry to standard error.
func Logger(verbose bool) *slog.Logger {
	h := handler{least: slog.LevelInfo, text: log.New(os.Stderr, "", log.LstdFlags|log.Lmicroseconds)}
	if verbose {
		h.least = slog.LevelDebug
	}
	if stderrIsJournal() {
		h.journal = journal.Send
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
func Field(key, value string) slog.Attr { return slog.Any(key, fieldOnly(value)) }

type fieldOnly string

// fieldName has a prefix so that no attribute can stand for MESSAGE or PRIORITY.
func fieldName(key string) string {
	return "STILLPROXY_" + strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, strings.ToUpper(key))
}

var priorities = map[slog.Level]journal.Priority{
	slog.LevelDebug: journal.PriDebug,
	slog.LevelInfo:  journal.PriInfo,
	slog.LevelWarn:  journal.PriWarning,
	slog.LevelError: journal.PriErr,
}

// handler writes "message key=value" on one line. systemd's own handler for slog
// puts attributes into fields alone, where journalctl does not show them.
type handler struct {
	least   slog.Level
	journal func(string, journal.Priority, map[string]string) error // nil without one
	text    *log.Logger                                             // for what the journal does not take
	attrs   []slog.Attr
}

func (h handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.least }

// Handle has slog spell the attributes, and makes a field of each one as it goes by.
func (h handler) Handle(ctx context.Context, r slog.Record) error {
	fields := map[string]string{"SYSLOG_IDENTIFIER": "stillproxy"}
	toField := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey || a.Key == slog.LevelKey || a.Key == slog.MessageKey {
			return slog.Attr{}
		}
		if value := a.Value.String(); value != "" {
			fields[fieldName(a.Key)] = value
		}
		if _, hidden := a.Value.Any().(fieldOnly); hidden {
			return slog.Attr{}
		}
		return a
	}
	var attrs strings.Builder
	speller := slog.NewTextHandler(&attrs, &slog.HandlerOptions{ReplaceAttr: toField})
	_ = speller.WithAttrs(h.attrs).Handle(ctx, r) // a Builder takes everything
	line := strings.TrimSpace(conditions.OneLine(r.Message) + " " + attrs.String())
	if h.journal != nil && h.journal(line, priorities[r.Level], fields) == nil {
		return nil
	}
	return h.text.Output(0, r.Level.String()+" "+line)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.attrs = slices.Concat(h.attrs, attrs)
	return h
}

// WithGroup does nothing, as the journal's fields are flat.
func (h handler) WithGroup(string) slog.Handler { return h }
