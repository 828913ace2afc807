package kube

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"golang.org/x/text/width"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// notANumber is used instead of a port that is none, so that it costs only itself.
const notANumber = math.MinInt32

// retyped returns an object with the types that its fields should have, for
// manifests that quote a number or leave a name unquoted.
func retyped(raw []byte) []byte {
	var tree any
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.UseNumber()
	if decoder.Decode(&tree) != nil {
		return raw
	}
	fixed, _ := json.Marshal(retype("", tree)) // what was decoded always encodes
	return fixed
}

func retype(key string, value any) any {
	switch v := value.(type) {
	case nil:
		return nil
	case map[string]any:
		for name, field := range v {
			v[name] = retype(strings.ToLower(name), field)
		}
		return v
	case []any:
		for i, item := range v {
			v[i] = retype("", item)
		}
		return v
	}
	text := strings.TrimSpace(fmt.Sprint(value))
	switch key {
	case "port", "nodeport", "healthchecknodeport", "timeoutseconds":
		if n, err := strconv.ParseFloat(text, 64); err == nil && n == math.Trunc(n) && math.Abs(n) <= math.MaxInt32 {
			return int32(n)
		}
		switch {
		case text == "":
			return nil
		case key == "timeoutseconds":
			return value
		}
		return notANumber
	case "ready", "serving", "terminating", "allocateloadbalancernodeports", "publishnotreadyaddresses":
		if truth, err := strconv.ParseBool(strings.ToLower(text)); err == nil {
			return truth
		}
	case "externalips", "clusterips", "loadbalancersourceranges", "addresses", "cidrs":
		return []string{text}
	case "targetport":
		if _, err := strconv.ParseInt(text, 10, 32); err != nil {
			return text
		}
	default:
		// Every other value that is read is text.
		return text
	}
	return value
}

// intended returns the kind that an unknown type is a slip for.
func (t typeName) intended() (kind, bool) {
	group, _, grouped := strings.Cut(strings.ToLower(strings.TrimSpace(t.APIVersion)), "/")
	// A custom resource may have any name, and its group has a dot.
	if grouped && strings.Contains(group, ".") && group != discoveryv1.GroupName && group != "networking.k8s.io" {
		return "", false
	}
	// A kind is ASCII letters and digits. With anything else it is a slip for certain, and only the guess can be wrong.
	typed := strings.ToLower(strings.TrimSpace(t.Kind))
	invalid := strings.ContainsFunc(typed, func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	typed = strings.TrimFunc(width.Fold.String(typed), func(r rune) bool { return !unicode.IsLetter(r) })
	for _, k := range [...]kind{kindService, kindEndpoints, kindSlice} {
		const slips = 2
		if len(typed) <= utf8.UTFMax*len(k) && levenshtein.ComputeDistance(typed, strings.ToLower(string(k))) <= slips {
			return k, true
		}
	}
	if k, short := map[string]kind{"svc": kindService, "ep": kindEndpoints}[typed]; short {
		return k, true
	}
	return kindService, invalid
}

func (t typeName) slipFor(k kind) error {
	version := "v1"
	if k == kindSlice {
		version = discoveryv1.SchemeGroupVersion.String()
	}
	return fmt.Errorf("kind %.60q of apiVersion %.60q is not known: write kind: %s and apiVersion: %s", t.Kind, t.APIVersion, k, version)
}
