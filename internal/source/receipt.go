package source

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"os"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
)

// Receipt records in run_dir what the kernel serves, in the format of the state
// directory. It is for one goroutine at a time.
type Receipt struct{ dir store.Dir }

// NewReceipt returns the receipt of a run_dir, which need not exist.
func NewReceipt(runDir string) *Receipt {
	RemoveOldReceipts(runDir)
	return &Receipt{store.Dir{Path: ReceiptDir(runDir)}}
}

// Save records a result that has been synced. rest is stored with it as JSON.
func (r *Receipt) Save(result *Result, rest any) (err error) {
	if result.rollback == nil || result.Nothing {
		return nil
	}
	run := result.run
	run.Rest, err = json.Marshal(rest)
	if err != nil {
		return err
	}
	return r.dir.Save(result.outcome, result.rollback, run)
}

// Remove is for when the rules are removed.
func (r *Receipt) Remove() error { return os.RemoveAll(r.dir.Path) }

// ReadReceipt returns what was saved, and fills in rest. It reads no source.
// Without a receipt, the error is fs.ErrNotExist.
func ReadReceipt(runDir string, rest any) (*Result, error) {
	m := store.Preload(ReceiptDir(runDir))
	if m.Dir == "" {
		return nil, cmp.Or(m.Damage, fs.ErrNotExist)
	}
	path := string(m.Run.ConfigPath)
	settings := m.Settings(path, m.Run.Flags)
	state := merge.New(merge.Options{}, cmp.Or(settings, files.ParseSettings(path, nil, m.Run.Flags)), m.ServiceCIDRs)
	m.Restore(state, settings)
	result := ResultOf(state.Outcome)
	result.run = m.Run
	return result, cmp.Or(m.Damage, json.Unmarshal(m.Run.Rest, rest))
}

// ReadReceiptRest fills in only rest, which costs the same for any number of services.
func ReadReceiptRest(runDir string, rest any) error {
	index, _, err := store.ReadIndex(ReceiptDir(runDir))
	if err != nil {
		return err
	}
	return json.Unmarshal(index.Run.Rest, rest)
}
