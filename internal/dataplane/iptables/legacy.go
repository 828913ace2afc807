package iptables

import (
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
	"stillproxy/services"
)

// legacyTable is the kernel's struct ipt_getinfo.
type legacyTable struct {
	name                 [32]byte
	validHooks           uint32
	hookEntry, underflow [5]uint32
	entries, size        uint32
}

// The socket options of legacy iptables, the same in both families.
const (
	getInfo    = 64
	getEntries = 65
)

func askLegacy(family services.Family, option uintptr, buffer unsafe.Pointer, size uint32) error {
	domain, level := unix.AF_INET, unix.SOL_IP
	if family == services.IPv6 {
		domain, level = unix.AF_INET6, unix.SOL_IPV6
	}
	socket, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(socket) }()
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(level), option, uintptr(buffer), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func readLegacyTable(family services.Family, name string) (info legacyTable, err error) {
	copy(info.name[:], name)
	err = askLegacy(family, getInfo, unsafe.Pointer(&info), uint32(unsafe.Sizeof(info)))
	return info, err
}

// legacyTables start with those of render.Table.
var legacyTables = [...]string{"filter", "nat", legacyMangle: render.WatchTable}

const legacyMangle = 2

// legacyWatcher compares the tables' sizes. Only a thorough look notices a rule that
// is replaced by another of the same size.
type legacyWatcher struct {
	family services.Family
	seen   [len(legacyTables)]legacyTable
	// mangle means that we keep rules there. To ask about a table loads it, and runs
	// modprobe if it is missing, so noMangle ends the questions until our next write.
	mangle, noMangle bool
	changed          backend.Scope
	hash             maphash.Hash
	// checksum is that of the last thorough look, or zero if we have written since.
	checksum uint64
}

func (*legacyWatcher) Close() {}

func (w *legacyWatcher) tables() []string {
	if w.mangle && !w.noMangle {
		return legacyTables[:]
	}
	return legacyTables[:legacyMangle]
}

func (w *legacyWatcher) Write(own backend.OwnWrite, write func() error) error {
	w.checksum, w.noMangle = 0, false
	w.compareSizes(backend.OwnWrite{})
	err := write()
	if err != nil {
		own = backend.OwnWrite{}
	}
	w.compareSizes(own)
	return err
}

// compareSizes covers the time from its last call, in which we wrote own.
func (w *legacyWatcher) compareSizes(own backend.OwnWrite) {
	for table, name := range w.tables() {
		// A table that went with its module has no entries.
		now, err := readLegacyTable(w.family, name)
		before := w.seen[table]
		w.noMangle = w.noMangle || table == legacyMangle && err != nil
		if own.Commits == 0 && now != before || int(now.entries) != int(before.entries)+own.Entries[table] {
			w.changed = backend.Anything
		}
		w.seen[table] = now
	}
}

func (w *legacyWatcher) Changed(thorough bool) backend.Scope {
	w.compareSizes(backend.OwnWrite{})
	scope := w.changed
	w.changed = backend.Unchanged
	if !thorough || scope != backend.Unchanged {
		return scope
	}
	// Hashing the rules without their counters costs a tenth of iptables-save.
	w.hash.Reset()
	for _, table := range w.tables() {
		err := eachLegacyRule(w.family, table, func(rule, counters, _ []byte) {
			clear(counters)
			_, _ = w.hash.Write(rule)
		})
		if err != nil && table == render.Filter.String() {
			return backend.Anything
		}
	}
	if sum := w.hash.Sum64(); sum != w.checksum {
		w.checksum, scope = sum, backend.Anything
	}
	return scope
}

// eachLegacyRule visits the rules of a table, with the counters and the target within each.
func eachLegacyRule(family services.Family, name string, visit func(rule, counters, target []byte)) error {
	// struct ipt_get_entries is the name and size, then the rules. Each rule has
	// its target's place and its own length in a header, which ends in its counters.
	const headerSize, sizeAt = 40, 32
	lengthAt, counters, end := 90, 96, 112
	if family == services.IPv6 {
		lengthAt, counters, end = 142, 152, 168
	}

	info, err := readLegacyTable(family, name)
	if err != nil {
		return err
	}
	// Outside the heap, tens of megabytes go back to the host at once.
	buffer, err := unix.Mmap(-1, 0, headerSize+int(info.size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(buffer) }()
	copy(buffer, name)
	binary.NativeEndian.PutUint32(buffer[sizeAt:], info.size)
	if err := askLegacy(family, getEntries, unsafe.Pointer(&buffer[0]), uint32(len(buffer))); err != nil {
		return err
	}
	for rules := buffer[headerSize:]; len(rules) >= end; {
		target, length := int(binary.NativeEndian.Uint16(rules[lengthAt-2:])), int(binary.NativeEndian.Uint16(rules[lengthAt:]))
		if target < end || length < target || length > len(rules) {
			return unix.EBADMSG
		}
		visit(rules[:length], rules[counters:end], rules[target:length])
		rules = rules[length:]
	}
	return nil
}

// LegacyTableInUse reports whether a legacy table may have a rule. Older kernels
// give every namespace each table that any has loaded, so that one exists says
// little. Ask only about one that does: asking would make it.
func LegacyTableInUse(family services.Family, name string) bool {
	info, err := readLegacyTable(family, name)
	// An empty table has a policy for each hook, and an end mark.
	return err != nil || int(info.entries) > bits.OnesCount32(info.validHooks)+1
}
