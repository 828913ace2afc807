package route

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Flannel is what flannel's subnet.env says.
type Flannel struct {
	Networks []netip.Prefix
	MTU      int
}

// ReadSmallFile returns the first 64 KiB of another program's text file. It does not hang on a FIFO.
func ReadSmallFile(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	text, err := io.ReadAll(io.LimitReader(file, 64<<10))
	return strings.TrimPrefix(string(text), "\ufeff"), err
}

// ReadFlannel reads a subnet.env. A missing file gives nothing, and no error.
func ReadFlannel(path string) (f Flannel, _ error) {
	text, err := ReadSmallFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return f, fmt.Errorf("%w: point flannel_env at flannel's subnet.env", err)
	}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "=")
		value = strings.Trim(value, ` "'`)
		switch key = strings.ToUpper(strings.TrimSpace(key)); key {
		case "FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK":
			for _, item := range strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == ' ' }) {
				network, err := netip.ParsePrefix(item)
				if err != nil {
					return Flannel{}, fmt.Errorf("%s: %s is %.60q, which is not a range: fix the file, or set cluster_cidr", path, key, item)
				}
				f.Networks = append(f.Networks, network.Masked())
			}
		case "FLANNEL_MTU":
			f.MTU, _ = strconv.Atoi(value)
		}
	}
	return f, nil
}
