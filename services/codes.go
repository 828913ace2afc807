package services

import (
	"stillproxy/internal/conditions"
	"stillproxy/internal/tomlvalue"
)

// The codes of what the readers of files find.
var (
	// Invalid is an error in a file, which keeps its last good content.
	Invalid = tomlvalue.Invalid
	// Conflict is a name, an address or a node port that another service has.
	Conflict = conditions.Define("conflict", conditions.Stale)
	// ExportConflict is a conflict within one export, which Kubernetes allows.
	ExportConflict = conditions.Define("export-conflict", conditions.Note)
	// Skipped is an object of an export, or a part of one, that cannot be served.
	Skipped = conditions.Define("skipped", conditions.Note)
	// Suspicious is valid, but unlikely to do what was meant.
	Suspicious = tomlvalue.Suspicious
)
