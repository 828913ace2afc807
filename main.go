// Stillproxy gives a Linux host Kubernetes-style service addresses from files.
package main

import (
	"os"

	"stillproxy/internal/cli"
)

func main() { os.Exit(cli.Main()) }
