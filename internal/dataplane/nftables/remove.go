package nftables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Exists reports whether a family has the table. A kernel without nftables has none.
func Exists(family services.Family, table string) bool {
	chains, _ := chainsOf(family, table)
	return chains >= 0
}

// chainsOf counts the chains of a table, or returns -1.
func chainsOf(family services.Family, table string) (int, error) {
	if !netfilter.Loaded() {
		return -1, nil
	}
	socket, err := netfilter.Open()
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return -1, nil
	} else if err != nil {
		return -1, err
	}
	defer socket.Close()
	r := reader{socket, family}
	if head, _ := r.get(unix.NFT_MSG_GETTABLE, table); head == nil {
		return -1, nil
	}
	chains, err := r.list(unix.NFT_MSG_GETCHAIN, table)
	return len(chains), err
}

// KubeProxyTable is where kube-proxy's nftables mode keeps its rules.
const KubeProxyTable = "kube-proxy"

// Remove deletes a table, if it is there.
func Remove(family services.Family, table string) (backend.Removal, error) {
	chains, err := chainsOf(family, table)
	if chains < 0 || err != nil {
		return backend.Removal{}, err
	}
	socket, err := netfilter.Open()
	if err != nil {
		return backend.Removal{}, err
	}
	defer socket.Close()
	w := reader{socket, family}.writer(table)
	// The kernel runs a deleted table's rules a little longer than it keeps the
	// table's maps, and they would refuse connections.
	w.FlushTable(w.table)
	if err = w.commit(); err == nil {
		w.DelTable(w.table)
		err = w.commit()
	}
	if err != nil {
		return backend.Removal{}, fmt.Errorf("cannot remove the table %s: %w", table, err)
	}
	return backend.Removal{Chains: chains}, nil
}
