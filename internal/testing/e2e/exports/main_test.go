// Package exports_test runs the daemon on etcd's snapshots, and the export script on a real etcd.
package exports_test

import (
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }
