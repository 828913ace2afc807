package httpserver

import (
	"encoding/json"
	"fmt"
	"net/http"
	"time"
)

func (s *Server) healthzPaths() http.Handler {
	mux := http.NewServeMux()
	// Any method is answered: HAProxy checks with OPTIONS unless told otherwise.
	mux.HandleFunc("/healthz", s.serveHealth)
	mux.HandleFunc("/livez", s.serveHealth)
	mux.HandleFunc("GET /node", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, true, s.view.Load().Node)
	})
	return mux
}

func (s *Server) metricsPaths(metrics http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	mux.HandleFunc("GET /proxyMode", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, s.view.Load().ProxyMode) })
	return mux
}

// serveHealth answers with kube-proxy's field names.
func (s *Server) serveHealth(w http.ResponseWriter, r *http.Request) {
	view := s.view.Load()
	good := view.healthy()
	answer := map[string]any{"lastUpdated": view.Node.LastSync, "currentTime": time.Now(), "healthy": good}
	if r.Pattern == "/healthz" {
		answer["nodeEligible"] = !view.Maintenance
		good = good && !view.Maintenance
	}
	writeJSON(w, good, answer)
}

func writeJSON(w http.ResponseWriter, healthy bool, value any) {
	body, _ := json.MarshalIndent(value, "", "\t") // these values always encode
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if !healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_, _ = w.Write(body) // the client may have gone
}
