package history

import (
	"fmt"
	"io"

	"stillproxy/internal/screen"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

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
