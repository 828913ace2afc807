package history

import (
	"fmt"
	"io"
	"slices"
	"time"

	"stillproxy/internal/screen"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

// About returns the entries that may concern a service, with only its changes.
func About(entries []Entry, name services.Name) []Entry {
	about := []Entry{}
	for _, e := range entries {
		e.Changes = slices.DeleteFunc(slices.Clone(e.Changes), func(c services.Difference) bool { return c.Service != name.String() })
		if len(e.Changes)+e.MoreChanges > 0 || slices.Contains(e.Services, name.String()) {
			about = append(about, e)
		}
	}
	return about
}

var styles = map[Kind]screen.Style{Rejected: screen.Bad, Blocked: screen.Bad, Rollback: screen.Warn}

// Print shows an entry with at most limit of its changes.
func (e Entry) Print(out *screen.Screen, limit int) {
	head := screen.Some(e.Files, maxFiles)
	if e.MoreFiles > 0 {
		head += fmt.Sprintf(" and %d more", e.MoreFiles)
	}
	table := out.Table()
	table.Row(screen.Bold.Of(fmt.Sprintf("%-5d", e.ID)), e.Time.Local().Format(time.DateTime), styles[e.Kind].Of(fmt.Sprintf("%-8s", e.Kind)), head)
	table.Print()
	line := func(text any) { out.Line("       %s", text) }
	if e.Message != "" {
		line(e.Message)
	} else if len(e.Changes)+e.MoreChanges == 0 {
		line(screen.Dim.Of("no service or setting changed"))
	}
	for _, c := range e.Changes[:min(len(e.Changes), limit)] {
		if e.Kind == Moved || e.Kind == Resolved {
			line(c)
		} else {
			line(c.Line())
		}
	}
	if more := len(e.Changes) - limit; more > 0 {
		line(screen.Dim.Of(fmt.Sprintf("and %d more; --all lists them", more)))
	}
	if e.MoreChanges > 0 {
		line(screen.Dim.Of(fmt.Sprintf("and %d more that were not kept", e.MoreChanges)))
	}
}

// Show prints earlier content, fit to be saved over its file. Several files are
// told apart by comments. Of an export only the services were kept, so it comes as TOML.
func Show(w io.Writer, versions []store.Version) error {
	for _, v := range versions {
		c, err := v.Content(nil)
		switch name := screen.Clean(v.Path); {
		case err != nil:
			return err
		case c == nil:
			_, err = fmt.Fprintf(w, "# %s did not exist\n", name)
		case len(versions) > 1:
			_, err = fmt.Fprintf(w, "\n# ==> %s <==\n", name)
		}
		if err == nil && c != nil && c.Kind == files.Export {
			document := kube.Join([]*kube.Objects{c.Objects})[0]
			err = tomlfile.Write(w, document.Services, document.Cluster)
		} else if err == nil {
			_, err = w.Write(v.Data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
