VERSION ?= $(shell packaging/version.sh)
LDFLAGS = -X stillproxy/internal/version.Version=$(VERSION)

# The linter is installed outside go.mod, so that its dependencies are not the product's.
LINTER_VERSION = v2.15.0
LINTER = .cache/golangci-lint-$(LINTER_VERSION)/golangci-lint

PACKAGES ?= ./...
STEPS ?= 1000
SEED ?= 1

PREFIX ?= /usr/local
DESTDIR ?=

.PHONY: build install demo lint test test-tools rpm test-package bench soak clean

# gRPC's tracing uses templates, which make the linker keep every method of every library.
build:
	CGO_ENABLED=0 go build -trimpath -tags grpcnotrace -ldflags '$(LDFLAGS)' -o bin/stillproxy .

# sudo's PATH often lacks go. Then what "make" has built is installed.
install: $(if $(shell command -v go),build)
	PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' packaging/install.sh

demo: build
	@.ci/install.sh demo
	CGO_ENABLED=0 go build -trimpath -o .cache/demo ./examples/demo
	@.cache/demo

$(LINTER):
	@echo "Installing golangci-lint $(LINTER_VERSION) into $(@D)"
	GOBIN='$(CURDIR)/$(@D)' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINTER_VERSION)

lint: $(LINTER)
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "Run gofmt -w on:" $$files; exit 1; }
	go vet $(PACKAGES)
	$(LINTER) run $(PACKAGES)

test-tools:
	@.ci/install.sh test

# Both binaries are built once, for all packages. The test cache cannot see them change, hence -count=1.
test: test-tools lint build
	CGO_ENABLED=1 go build -race -ldflags '$(LDFLAGS)' -o .cache/race/stillproxy .
	STILLPROXY_TEST_BINARY='$(CURDIR)/.cache/race/stillproxy' STILLPROXY_TEST_STATIC_BINARY='$(CURDIR)/bin/stillproxy' \
		CGO_ENABLED=1 go test -race -count=1 -timeout 20m $(PACKAGES)

rpm:
	packaging/build-rpm.sh

test-package:
	packaging/test-guest.sh

bench: build
	@.ci/install.sh demo
	go run ./internal/testing/bench $(BENCH)

soak:
	go test ./internal/testing/e2e/soak -run TestSoak -timeout 0 -v -args -steps=$(STEPS) -seed=$(SEED)

clean:
	rm -rf bin dist .cache
