package source

import (
	"os"
	"strings"
	"testing"
	"time"
)

// A reload, and a removal from another file, wait for the readings that are owed.
func TestLargeFileIsOwedOnceItsSlowWriterIsDone(t *testing.T) {
	const big = "services.d/big.json"
	s := newSite(t, "")
	r := newReader(s.options(), nil)
	s.Result, _ = r.first(t.Context(), false)

	f, err := os.Create(s.path(big))
	s.check(err)
	_, err = f.WriteString(exported("y@2>1") + strings.Repeat(" ", quickSize))
	s.check(err)
	r.scanner.scan(t.Context(), s.Settings, onEvent, time.Now())
	file := r.scanner.files[s.path(big)]
	file.faultySince = file.faultySince.Add(-writerPatience)
	r.await(t.Context())
	s.Result, _ = r.decide(r.scanner.view(s.Settings))
	s.is("", "big.json*still writing")

	s.check(f.Close())
	for file.cancel == nil {
		<-at(file.retryAt)
		r.scanner.retry(t.Context())
	}
	r.scanner.scan(t.Context(), s.Settings, onDemand, time.Now())
	r.await(t.Context())
	s.Result, _ = r.decide(r.scanner.view(s.Settings))
	s.is("y@2>1")
}
