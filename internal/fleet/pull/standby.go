package pull

import (
	"bytes"
	"context"
	"net/http"
	"time"

	"stillproxy/internal/fleet/serve"
)

// Of the servers that wait for changes, one is the primary, and a node downloads
// from it alone. It asks the others only for their tags. One that has something that
// the primary has not delivered becomes the primary, so it does not matter how that failed.
const (
	// headStart is how long the primary has to deliver what another server has.
	headStart = time.Second
	// overdue is the age at which the node's file has missed a renewal.
	overdue = renewedWithin / 2
)

// ask returns the latest file that was downloaded from a server, after one round with it.
func (p *Puller) ask(ctx context.Context, s *server) (file *edition, err error) {
	primary := p.primary.Load()
	standby := s.tag != "" && primary != nil && primary != s
	if standby {
		if needed, err := p.standBy(ctx, s); !needed {
			return s.last, err
		}
	}
	file, err = s.fetch(ctx, p.client)
	switch {
	case s.tag == "": // it failed, or is an ordinary web server
		p.primary.CompareAndSwap(s, nil)
	case standby:
		p.primary.Store(s)
	default:
		p.primary.CompareAndSwap(nil, s)
	}
	return file, err
}

// standBy waits for a server's next tag, and reports whether its file is needed.
func (p *Puller) standBy(ctx context.Context, s *server) (bool, error) {
	response, err := s.request(ctx, p.client, http.MethodHead, http.Header{"If-None-Match": {s.tag}})
	if err != nil {
		return false, err
	}
	_ = response.Body.Close() // it is empty
	if s.tag = tagIn(response); s.tag == "" {
		return true, nil // a GET tells what has become of the server
	}
	tag, _ := serve.ParseTag(s.tag)
	s.renewed = onThisClock(time.Unix(tag.Checked, 0), response.Header, time.Now())
	if p.primary.Load() != nil {
		sleep(ctx, headStart)
	}
	own := p.own.Load()
	if s.tag == s.last.tag {
		return false, nil
	}
	if own == nil || time.Since(own.renewed) > overdue {
		return true, nil
	}
	ours, _ := serve.ParseTag(own.tag)
	return tag.Revision > own.Revision && !bytes.Equal(tag.Content, ours.Content), nil
}

// tagIn returns the ETag of a server that waits for changes, and otherwise "".
func tagIn(response *http.Response) string {
	etag := response.Header.Get("ETag")
	if _, ok := serve.ParseTag(etag); !ok || response.Header.Get("Preference-Applied") == "" {
		return ""
	}
	return etag
}
