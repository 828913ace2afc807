package route

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestALookUpOfNoAddressDoesNotReachTheKernel(t *testing.T) {
	if hop := new(Host).LookUp(Query{}); !errors.Is(hop.Err, unix.EDESTADDRREQ) {
		t.Errorf("got %v", hop.Err)
	}
}
