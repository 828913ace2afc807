package iptables

import (
	"bytes"
	"context"
	"errors"
	"io"

	"stillproxy/render"
)

// Save reads every table.
func (t *Tools) Save(ctx context.Context) (Dump, error) {
	text, err := t.read(ctx, nil, "", func(_, _ string) bool { return true })
	if err != nil {
		return nil, err
	}
	// Others' rules slow every call as much as ours do.
	t.runner.expect(bytes.Count(text, []byte("\n")))
	return ParseDump(text)
}

// saveBuiltIns reads only the chains that hold our jumps, on nft. Any other
// chain counts as empty.
func (t *Tools) saveBuiltIns(ctx context.Context) (Dump, error) {
	var text, others bytes.Buffer
	err := t.saveInPieces(ctx, &text, "", func(table, chain string) bool {
		if !isOurs(chain) && table == render.Filter.String() && !holdsJump(table, chain) {
			others.WriteString("-N " + chain + "\n")
		}
		return holdsJump(table, chain)
	})
	if err != nil {
		return nil, err
	}
	return ParseDump(bytes.Replace(text.Bytes(), []byte("*filter\n"), append([]byte("*filter\n"), others.Bytes()...), 1))
}

// read runs iptables-save with args. Where that cannot finish, or gives up at a
// rule written with nft, it lists the wanted chains with "-S" and listFlags.
func (t *Tools) read(ctx context.Context, args []string, listFlags string, wanted func(table, chain string) bool) ([]byte, error) {
	var text bytes.Buffer
	if !t.busy() {
		err := t.unlessStarved(ctx, func(ctx context.Context) error { return t.runner.run(ctx, nil, &text, t.program("-save"), args...) })
		if !t.nft || ctx.Err() != nil || err == nil && !bytes.Contains(text.Bytes(), []byte("' is incompatible")) {
			return text.Bytes(), err
		}
		// A program that cannot run at all is for the operator to know of.
		if refused(err) && t.runner.run(ctx, nil, nil, t.program("-save"), "--version") != nil {
			return nil, err
		}
		text.Reset()
	}
	err := t.saveInPieces(ctx, &text, listFlags, wanted)
	return text.Bytes(), err
}

// write writes the updates, each table in one step. Where that cannot finish, it
// writes them in pieces. What their listings print goes to listed, which may be nil.
func (t *Tools) write(ctx context.Context, listed io.Writer, updates ...render.Update) error {
	var input []byte
	size := 0
	for _, u := range updates {
		input, size = append(input, u.Text(t.nft)...), size+u.Size()
	}
	if large := size > pieceSize; !large || !t.busy() {
		err := t.unlessStarved(ctx, func(ctx context.Context) error { return t.restoreText(ctx, input, listed) })
		// A large write lists its table, which fails at a rule written with nft.
		if !errors.Is(err, errBusy) && (!t.nft || !large || !refused(err)) {
			return err
		}
	}
	for _, u := range updates {
		if err := t.writeInPieces(ctx, u); err != nil {
			return err
		}
	}
	return nil
}
