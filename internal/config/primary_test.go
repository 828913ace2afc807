package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestNodePortAddresses(t *testing.T) {
	const key, loopback = "nodeport_addresses", "127.0.0.0/8 ::1/128"
	for _, c := range []struct {
		file, flag, ranges string
		primary, warns     bool
	}{
		{file: `"all"`},
		{file: `["10.0.0.0/8", "ALL", "primary"]`},
		{file: `"all,localhost"`, warns: true},
		{file: `"primary, localhost"`, ranges: loopback, primary: true, warns: true},
		{file: `["primary", "localhost"]`, ranges: loopback, primary: true, warns: true},
		{file: `["primary", "10.0.0.0/8"]`, ranges: "10.0.0.0/8", primary: true},
		{file: `"localhost"`, ranges: loopback, warns: true},
		{file: `"127.0.0.1"`, ranges: "127.0.0.1/32", warns: true},
		{file: `"10.0.0.0/8"`, flag: "Primary", primary: true},
		{file: `"10.0.0.0/8"`, flag: "primary,localhost", ranges: loopback, primary: true, warns: true},
		{file: `"primary,localhost"`, flag: "10.0.0.0/8", ranges: "10.0.0.0/8"},
		{file: `"primary"`, flag: "all"},
	} {
		flags := Flags{}
		if c.flag != "" {
			flags[key] = c.flag
		}
		s, document, problems := Parse(path, []byte(key+" = "+c.file), flags)
		ranges, warns := strings.Trim(fmt.Sprint(s.NodePortAddresses), "[]"), len(document.Warnings) > 0
		if len(problems) > 0 || ranges != c.ranges || s.NodePortPrimary != c.primary || warns != c.warns {
			t.Errorf("%+v: ranges %q, primary %v, warnings %v, problems %v", c, ranges, s.NodePortPrimary, document.Warnings, problems)
		}
	}
	if _, _, problems := Parse(path, []byte(key+` = "primary,loclhost"`), nil); len(problems) != 1 {
		t.Errorf("problems with a typo: %v", problems)
	}
}
