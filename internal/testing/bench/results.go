package main

import (
	"fmt"
	"slices"
	"strings"
)

type unit int

const (
	seconds unit = iota
	byteCount
	shareOfCore
	connections
)

// measure is a row of the table.
type measure struct {
	name string
	unit unit
}

var (
	start             = measure{"start", seconds}
	startFromSnapshot = measure{"start from the etcd snapshot", seconds}
	change            = measure{"one endpoint changed", seconds}
	changeEtcd        = measure{"from the write to etcd until traffic follows", seconds}
	memory            = measure{"resident memory", byteCount}
	idle              = measure{"idle, share of a core", shareOfCore}
	connect           = measure{"connect()", seconds}
	restart           = measure{"restart, rules in place", seconds}
	changeMany        = measure{"1,000 services changed", seconds}
	flushed           = measure{"repair of flushed rules", seconds}
	replaced          = measure{"repair of a deleted table", seconds}
	besideSilent      = measure{"one of 5 endpoints silent: failed connections of 200", connections}
	startOneFile      = measure{"all in one file: start", seconds}
	changeOneFile     = measure{"all in one file: one endpoint changed", seconds}
	changeSnapshot    = measure{"all in one etcd snapshot: one endpoint changed", seconds}
	startHuge         = measure{"100,000 services: start", seconds}
	changeHuge        = measure{"100,000 services: one endpoint changed", seconds}
	startWide         = measure{"one service, 5,000 endpoints: start", seconds}
	connectWide       = measure{"one service, 5,000 endpoints: connect()", seconds}
	startNodePorts    = measure{"2,000 node ports: start", seconds}
	connectNodePort   = measure{"2,000 node ports: connect() to one", seconds}
)

var rows = []measure{
	start, startFromSnapshot, change, changeEtcd, memory, idle, connect,
	restart, changeMany, flushed, replaced, besideSilent,
	startOneFile, changeOneFile, changeSnapshot, startHuge, changeHuge,
	startWide, connectWide, startNodePorts, connectNodePort,
}

type cell struct {
	measure measure
	size    int
	column  column
}

type results struct {
	sizes  []int
	values map[cell][]float64
}

func (r *results) add(m measure, size int, col column, value float64) {
	if r.values == nil {
		r.values = map[cell][]float64{}
	}
	if !slices.Contains(r.sizes, size) {
		r.sizes = append(r.sizes, size)
	}
	r.values[cell{m, size, col}] = append(r.values[cell{m, size, col}], value)
}

// spread gives the median and the quartiles.
func (r *results) spread(c cell) (low, median, high float64, ok bool) {
	// kube-proxy has one source.
	if usual, alike := map[measure]measure{startFromSnapshot: start, changeOneFile: change, changeSnapshot: change}[c.measure]; alike && c.column == kubeProxy {
		c.measure = usual
	}
	sorted := slices.Sorted(slices.Values(r.values[c]))
	n := len(sorted)
	if n == 0 {
		return 0, 0, 0, false
	}
	return sorted[n/4], sorted[n/2], sorted[n-1-n/4], true
}

// scale picks the unit in which a value reads best.
func (u unit) scale(value float64) (factor float64, name string) {
	switch {
	case u == byteCount:
		return 1e-6, " MB"
	case u == shareOfCore:
		return 100, "%"
	case u == connections:
		return 1, ""
	case value >= 1:
		return 1, " s"
	case value >= 1e-3:
		return 1e3, " ms"
	}
	return 1e6, " µs"
}

func digits(value float64) string {
	switch {
	case value >= 20:
		return fmt.Sprintf("%.0f", value)
	case value >= 2:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.2f", value)
}

func (u unit) format(value float64) string {
	if u == connections {
		return fmt.Sprint(value)
	}
	factor, name := u.scale(value)
	return digits(value*factor) + name
}

func (r *results) text(c cell) string {
	low, median, high, ok := r.spread(c)
	if !ok {
		return ""
	}
	text := c.measure.unit.format(median)
	if factor, _ := c.measure.unit.scale(median); digits(low*factor) != digits(high*factor) {
		text += fmt.Sprintf(" (%s–%s)", digits(low*factor), digits(high*factor))
	}
	if _, plain, _, ok := r.spread(cell{c.measure, c.size, oneRule}); ok {
		return text + fmt.Sprintf(", %s× one rule", digits(median/plain))
	}
	if ratio, ok := r.advantage(c); ok {
		text += ", " + ratio
	}
	return text
}

// advantage is how many times kube-proxy's time or memory, on iptables-legacy, is that of the cell.
func (r *results) advantage(c cell) (ratio string, ok bool) {
	_, ours, _, _ := r.spread(c)
	_, theirs, _, ok := r.spread(cell{c.measure, c.size, kubeProxy})
	timeOrMemory := c.measure.unit == seconds || c.measure.unit == byteCount
	return digits(theirs/ours) + "×", ok && timeOrMemory && !c.column.isKubeProxy()
}

// table gives Markdown, the largest size first.
func (r *results) table() (text string) {
	for _, size := range slices.Backward(r.sizes) {
		text += r.tableOf(size, rows, r.text)
	}
	return text
}

// headline gives the README's table, and the ratios that it stands for.
func (r *results) headline() string {
	if r.sizes == nil {
		return ""
	}
	size := slices.Max(r.sizes)
	medians := r.tableOf(size, []measure{start, change, connect, memory}, func(c cell) string {
		_, median, _, ok := r.spread(c)
		if !ok {
			return ""
		}
		return c.measure.unit.format(median)
	})
	var ratios string
	for _, m := range []measure{start, change, memory} {
		var parts []string
		for _, col := range ourColumns {
			if ratio, ok := r.advantage(cell{m, size, col}); ok {
				parts = append(parts, ratio+" on "+backendNames[col])
			}
		}
		if parts != nil {
			ratios += fmt.Sprintf("- %s, against %s: %s\n", m.name, columnNames[kubeProxy], strings.Join(parts, ", "))
		}
	}
	return medians + "\n" + ratios
}

// tableOf leaves out the rows and columns that were not measured.
func (r *results) tableOf(size int, measures []measure, format func(cell) string) string {
	columns := slices.DeleteFunc([]column{kubeProxy, kubeProxyNFT, onLegacy, onNFT, native}, func(col column) bool {
		return r.values[cell{start, size, col}] == nil
	})
	names := []string{humanize(size) + " services"}
	for _, col := range columns {
		names = append(names, columnNames[col])
	}
	text := "\n" + head(names...)
	for _, m := range measures {
		cells := []string{m.name}
		for _, col := range columns {
			cells = append(cells, format(cell{m, size, col}))
		}
		if r.values[cell{m, size, native}] != nil {
			text += row(cells...)
		}
	}
	return text
}

// humanize groups the digits of a number below a million.
func humanize(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%d,%03d", n/1000, n%1000)
}
