package balancer

import (
	"flag"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait.
	_ = flag.Set("test.parallel", "6")
	labtest.Main(m)
}
