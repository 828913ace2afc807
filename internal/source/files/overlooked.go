package files

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/export"
)

// setAside matches the names of drafts and of files that are switched off.
var setAside = regexp.MustCompile(`(?i)^[.#]|~$|\.(te?mp|part|partial|new|old|bak|backup|orig|save|sw.|disabled|off|example|sample|md|rpm\w+|dpkg-\w+)$`)

// overlooked warns of the skipped files that look like sources. They are not
// simply read: k3s, for one, keeps many snapshots of a cluster side by side.
func (l *listing) overlooked() (warnings []conditions.Condition) {
	for _, path := range l.skipped {
		if setAside.MatchString(filepath.Base(path)) || isSourceName(filepath.Base(path)) {
			continue
		}
		switch info, err := os.Lstat(path); {
		case err != nil:
		case info.IsDir() && len(l.files) == 0:
			warnings = append(warnings, services.Suspicious.In(path,
				"it is skipped, as subdirectories are not read: to serve it, add it to the setting sources"))
		case looksLikeSource(path):
			warnings = append(warnings, services.Suspicious.In(path, "it is skipped because of its name: to serve it, rename it to end in "+
				".db (an etcd snapshot), .zip, .json, .yaml or .toml, or add it to the setting sources"))
		}
	}
	return warnings
}

func looksLikeSource(path string) bool {
	f, _, err := Open(path)
	if err != nil {
		return errors.Is(err, fs.ErrPermission) // as a snapshot would be
	}
	defer func() { _ = f.Close() }()
	head, _ := readStart(f, headSize)
	// Under a TOML name, only the bytes can make it an export.
	return export.Recognise(path+".toml", head) || bytes.Contains(head, []byte("[services"))
}
