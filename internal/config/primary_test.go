package config

import "testing"

func TestPrimaryStandsAlone(t *testing.T) {
	const key = "nodeport_addresses"
	if s := mustParse(t, key+` = "10.0.0.0/8"`, Flags{key: "Primary"}); !s.NodePortPrimary || s.NodePortAddresses != nil {
		t.Errorf("the flag does not beat ranges: %+v", s)
	}
	if s := mustParse(t, key+` = ["primary"]`, Flags{key: "10.0.0.0/8"}); s.NodePortPrimary {
		t.Error("the flag does not beat primary")
	}
	if _, _, problems := Parse(path, []byte(key+` = ["primary", "10.0.0.0/8"]`), nil); len(problems) != 1 {
		t.Errorf("problems: %v", problems)
	}
}
