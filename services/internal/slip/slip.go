// Package slip words the usual mistakes in files of Kubernetes objects, so that
// each has one message in YAML and JSON. No message quotes the file.
package slip

// Export is the advice for a file that is no export.
const Export = "export with kubectl get services,endpointslices,nodes -A -o json"

// The mistakes.
const (
	NoObjects = "the file holds no Kubernetes object, or has other text around it: keep only the objects' YAML or JSON, or " + Export
	Template  = "this is an unrendered Helm or Jinja template: render it first, as with helm template, or " + Export
	Tab       = "this is not valid YAML, as the line is indented with a tab: replace the tabs with spaces"
	OddSpace  = "the line has a no-break space or another invisible character, as after a copy from a web page: replace each with a plain space"
)

// OddSpaces is a regular expression for a character that looks like a space and is none.
const OddSpaces = `[\x{a0}\x{2000}-\x{200d}\x{202f}\x{2060}\x{3000}]`
