package files

import (
	"path/filepath"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/services"
)

// This file reads Options.AsFile in place of Options.AsDest.

// resolved gives one spelling for a path, of which the end need not exist.
func resolved(path string) string {
	path, _ = filepath.Abs(path)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	if dir := filepath.Dir(path); dir != path {
		return filepath.Join(resolved(dir), filepath.Base(path))
	}
	return path
}

func (o *Options) isDest(path string) bool {
	return o.AsDest != "" && resolved(path) == resolved(o.AsDest)
}

// bytesOf returns where to find what path is taken to hold.
func (o *Options) bytesOf(path string) string {
	if o.isDest(path) {
		return o.AsFile
	}
	return path
}

// standsIn returns the destination's name if it lies in the directory.
func (o *Options) standsIn(dir string) string {
	if o.AsDest == "" || resolved(filepath.Dir(o.AsDest)) != resolved(dir) {
		return ""
	}
	return filepath.Base(o.AsDest)
}

// isCandidate reports whether path is the file that is yet to be moved to the
// destination, which must not count twice.
func (o *Options) isCandidate(path string) bool {
	return o.AsDest != "" && !o.isDest(path) && resolved(path) == resolved(o.AsFile)
}

func (o *Options) replacesSettings(path string) bool { return o.isDest(path) && o.isDest(o.ConfigPath) }

// CheckAsFile says why AsFile cannot be read, or returns "".
func (o *Options) CheckAsFile() string {
	if o.AsDest == "" {
		return ""
	}
	if err := config.RefuseURL(o.AsFile); err != nil {
		return err.Error()
	}
	f, _, err := Open(o.AsFile)
	if err != nil {
		return faulty(err).Error
	}
	_ = f.Close()
	return ""
}

// standInProblems says why the check of a stand-in would mean nothing.
func (o *Options) standInProblems(l *listing) []conditions.Condition {
	if o.AsDest == "" {
		return nil
	}
	if o.isDest(o.ConfigPath) || slices.ContainsFunc(l.files, func(f listed) bool { return o.isDest(f.path) }) {
		return nil
	}
	message := "a file there would not be read: name the settings file (" + o.ConfigPath +
		", or give --config), a source, or a file in a source directory"
	if slices.ContainsFunc(l.skipped, o.isDest) {
		message = "a file of this name would be skipped: end it in .toml, .json, .yaml, .yml, .db or .zip, and start it with no dot"
	}
	return []conditions.Condition{services.Invalid.In(o.AsDest, "%s", message)}
}
