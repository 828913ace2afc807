package iptables

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/netfilter"
	"stillproxy/render"
)

// iptables-nft starts its work again whenever any program commits to any table,
// so beside a busy one a large read or write never ends. Such work is then done
// in pieces that fit between two of the other's commits.

const (
	// pieceSize is in chains. A piece takes about 50 ms.
	pieceSize = 256
	// A call may lose this many races, and commit twice, before it is ended.
	maxRestarts = 2
	// busyMemory is how long no large call is tried after one was ended.
	busyMemory = time.Minute
)

var errBusy = errors.New("another program keeps changing nftables")

// unlessStarved runs a call, and ends it with errBusy if it keeps starting again.
func (t *Tools) unlessStarved(ctx context.Context, call func(context.Context) error) error {
	if !t.nft {
		return call(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// Most calls are over before this begins.
	watch := time.AfterFunc(100*time.Millisecond, func() {
		socket, err := netfilter.Open()
		if err != nil {
			return
		}
		defer socket.Close()
		first, err := socket.Generation()
		for err == nil && ctx.Err() == nil {
			time.Sleep(20 * time.Millisecond)
			var now uint32
			if now, err = socket.Generation(); err == nil && now-first > maxRestarts+uint32(len(render.RuleSet{})) {
				cancel(errBusy)
			}
		}
	})
	defer watch.Stop()
	err := call(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errBusy) {
		t.runner.busyUntil = time.Now().Add(busyMemory)
		return errBusy
	}
	return err
}

func (t *Tools) busy() bool { return t.nft && time.Now().Before(t.runner.busyUntil) }

// inPieces hands the chains to do in order. The pieces shrink until they fit.
func (t *Tools) inPieces(ctx context.Context, chains []string, do func(context.Context, []string) error) error {
	for size := pieceSize; len(chains) > 0; {
		piece := chains[:min(size, len(chains))]
		var err error
		if len(piece) == 1 {
			err = do(ctx, piece)
		} else {
			err = t.unlessStarved(ctx, func(ctx context.Context) error { return do(ctx, piece) })
		}
		switch {
		case errors.Is(err, errBusy):
			size = max(1, len(piece)/2)
		case err != nil:
			return err
		default:
			chains, size = chains[len(piece):], min(pieceSize, size+size/8+1)
		}
	}
	return nil
}

// writeInPieces writes each chain before those that lead to it, and deletes
// last, so that every packet meets a service's old rules or its new ones.
func (t *Tools) writeInPieces(ctx context.Context, update render.Update) error {
	write := func(ctx context.Context, part render.Update) error {
		part.Table = update.Table
		return t.restoreText(ctx, part.Text(true), nil)
	}
	fill := func(ctx context.Context, names []string) error {
		part := render.Chains{}
		for _, name := range names {
			part[name] = update.Write[name]
		}
		return write(ctx, render.Update{Write: part})
	}
	_, targetsFirst := update.Write.Walk(slices.Sorted(maps.Keys(update.Write)))
	if err := t.inPieces(ctx, targetsFirst, fill); err != nil {
		return err
	}
	if err := write(ctx, render.Update{Commands: update.Commands}); err != nil {
		return err
	}
	// All are emptied before any goes, as they may lead to each other.
	if err := t.inPieces(ctx, update.Delete, fill); err != nil {
		return err
	}
	return t.inPieces(ctx, update.Delete, func(ctx context.Context, names []string) error {
		return write(ctx, render.Update{Delete: names})
	})
}

// list appends the chains of a table to text, as "iptables -S" prints them.
func (t *Tools) list(ctx context.Context, socket netfilter.Socket, text *bytes.Buffer, table string, chains []string, flags string) error {
	var piece func(ctx context.Context, chains []string) error
	piece = func(ctx context.Context, chains []string) error {
		before := text.Len()
		input := "*" + table + "\n-S " + strings.Join(chains, flags+"\n-S ") + flags + "\nCOMMIT\n"
		err := t.restoreText(ctx, []byte(input), text)
		// One chain that has gone, or that has a rule written with nft, fails them all.
		if refused(err) && len(chains) > 1 {
			text.Truncate(before)
			if err := t.restoreText(ctx, []byte("*"+table+"\nCOMMIT\n"), nil); err != nil {
				return err
			}
			if err = piece(ctx, chains[:len(chains)/2]); err == nil {
				err = piece(ctx, chains[len(chains)/2:])
			}
		} else if refused(err) {
			var outlined string
			outlined, err = outline(socket, t.family, table, chains[0])
			text.Truncate(before)
			text.WriteString(outlined)
		}
		if err != nil {
			text.Truncate(before)
		}
		return err
	}
	text.WriteString("*" + table + "\n")
	// A name with a space or a quote would be read as something else, and cannot be ours.
	chains = slices.DeleteFunc(slices.Clone(chains), func(name string) bool { return strings.ContainsAny(name, " \t\n\"'") })
	// Ours come together, as they can always be listed.
	slices.SortFunc(chains, func(a, b string) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a, b))
	})
	err := t.inPieces(ctx, chains, piece)
	text.WriteString("COMMIT\n")
	return err
}

func rank(chain string) int {
	if isOurs(chain) {
		return 0
	}
	return 1
}

// saveInPieces appends the wanted chains of every iptables table to text.
func (t *Tools) saveInPieces(ctx context.Context, text *bytes.Buffer, flags string, wanted func(table, chain string) bool) error {
	socket, err := netfilter.Open()
	if err != nil {
		return err
	}
	defer socket.Close()
	tables, err := nftChains(socket, t.family)
	if err != nil {
		return err
	}
	for _, table := range []string{"filter", "nat", "raw", "mangle", "security"} {
		maps.DeleteFunc(tables[table], func(chain string, _ bool) bool { return !wanted(table, chain) })
		if len(tables[table]) == 0 {
			continue
		}
		if err := t.list(ctx, socket, text, table, slices.Collect(maps.Keys(tables[table])), flags); err != nil {
			return err
		}
	}
	return nil
}
