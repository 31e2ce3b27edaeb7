UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
BIN := .venv/bin
NODE_MODULES := clients/typescript/node_modules
BUF := $(NODE_MODULES)/.bin/buf
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo -n)
INSTALL_BUBBLEWRAP := $(strip \
	$(if $(shell command -v apt-get),apt-get update -qq && apt-get install -y bubblewrap, \
	$(if $(shell command -v dnf),dnf install -y bubblewrap, \
	$(if $(shell command -v pacman),pacman -S --noconfirm bubblewrap, \
	$(if $(shell command -v apk),apk add bubblewrap,zypper install -y bubblewrap)))))

# A test spends about half of its time waiting, so it takes this many to keep two cores busy.
TEST_PROCESSES := 5

# `make run` serves HTTP too, on a free port if the gRPC address was chosen. It leaves that to a config file, and
# opens no port beside a private socket.
CHOSEN = $(ARGS) $(if $(SANDKEEPER_CONFIG),--config) $(if $(SANDKEEPER_LISTEN),--listen $(SANDKEEPER_LISTEN))
ifeq ($(findstring --config,$(CHOSEN))$(findstring unix:,$(CHOSEN)),)
run: export SANDKEEPER_HTTP_LISTEN ?= 127.0.0.1:$(if $(findstring --listen,$(CHOSEN)),0,50053)
endif

# Without cached bytecode, each start of the server takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run console test test-hosts test-power lint generate generate-python bench soak fuzz releases harnesses frameworks lint-frameworks environment bubblewrap

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

run: $(UV) bubblewrap ## Serve gRPC on 127.0.0.1:50051 and HTTP on :50053; ARGS="--listen ..." passes flags
	@$(UV) sync --quiet --frozen --inexact --no-dev
	@exec $(BIN)/sandkeeper-server $(ARGS)

console: $(UV) ## Open the web console on a running server; ARGS passes flags
	@$(UV) sync --quiet --frozen --inexact --no-dev --extra console
	@exec $(BIN)/sandkeeper console $(ARGS)

test: environment bubblewrap $(if $(shell command -v npm),$(NODE_MODULES)) ## Run the tests; ARGS goes to pytest, and ARGS=--everything adds the slow ones
	@! command -v go >/dev/null || { go -C clients/go mod download && go -C tests/integration/http/connect_go mod download; }
	$(BIN)/pytest --numprocesses=$(TEST_PROCESSES) $(ARGS)

test-hosts: environment ## Test cgroup v2 and systemd in a virtual machine (needs root on Debian 12)
	$(BIN)/python -m tests.hosts $(UV) $(ARGS)

test-power: environment ## Cut a virtual machine's power under load, and check what is left; ARGS="--cuts 20"
	$(BIN)/python -m tests.hosts.power $(UV) $(ARGS)

lint: environment $(NODE_MODULES) ## Check style, types, imports and protos (needs Node and Go)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BUF) lint
	for release in tests/compatibility/fixtures/*; do $(BUF) breaking --against $$release/api.binpb || exit; done
	$(BUF) format --diff --exit-code
	cd clients/typescript && npx tsc --noEmit
	cd clients/go && go vet ./... && ! gofmt -l . | grep .

generate: generate-python $(NODE_MODULES) ## Rebuild all stubs and the reference pages (needs Node and Go)
	$(BUF) generate
	$(BIN)/python docs/generate.py

generate-python: environment ## Rebuild only the Python stubs
	rm -f clients/python/sandkeeper/v1/*_pb2*
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto proto/sandkeeper/v1/*.proto \
		--python_out=clients/python --grpc_python_out=clients/python \
		--mypy_out=quiet:clients/python --mypy_grpc_out=quiet:clients/python

bench: environment bubblewrap ## Measure speed and density beside their baselines
	$(BIN)/python -m tests.benchmarks $(ARGS)

soak: environment bubblewrap ## Run the long fault workload and check the three promises
	$(BIN)/python -m tests.faults $(ARGS)

fuzz: $(UV) bubblewrap ## Fuzz each parser for three minutes, in a sandbox; ARGS="--seconds 60 archives" picks
	@$(UV) sync --quiet --frozen --inexact --group fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

releases: environment ## Install the earlier releases from git history, for the tests of upgrades
	$(BIN)/python -m tests.harness.release

harnesses: $(UV) ## Install Harbor and mini-swe-agent for their tests and benchmark (needs Python 3.12)
	UV_PROJECT_ENVIRONMENT=.venv-harnesses $(UV) sync --quiet --frozen --no-dev --python '$(or $(PYTHON),>=3.12)' \
		--extra harbor --extra mini-swe-agent

frameworks: $(UV) ## Install deepagents, Pydantic AI and the OpenAI Agents SDK for their tests
	for group in frameworks deepagents-suite; do \
		UV_PROJECT_ENVIRONMENT=.venv-$$group $(UV) sync --quiet --frozen --no-dev --group $$group || exit; done

lint-frameworks: frameworks ## Check the types of those three adapters against the frameworks' own
	.venv-frameworks/bin/mypy --cache-dir=.venv-frameworks/mypy-cache --follow-imports=silent \
		$(addprefix clients/python/sandkeeper/adapters/,deepagents/*.py pydantic_ai.py openai_agents/*.py)

environment: $(UV)
	@$(UV) sync --quiet --frozen

.tools/uv/bin/uv:
	@python3 -m pip install --quiet --target .tools/uv uv 2>/dev/null \
		|| { python3 -m venv .tools/uv && .tools/uv/bin/pip install --quiet uv; } \
		|| { echo "Install uv, then try again: curl -LsSf https://astral.sh/uv/install.sh | sh"; exit 1; }

# Elsewhere than on Linux, the server itself says which providers can be used.
bubblewrap:
	@[ "$$(uname)" != Linux ] || command -v bwrap >/dev/null \
		|| $(AS_ROOT) sh -c '$(INSTALL_BUBBLEWRAP)' >/dev/null 2>&1 \
		|| { echo "Install bubblewrap, then try again: sudo sh -c '$(INSTALL_BUBBLEWRAP)'"; exit 1; }

$(NODE_MODULES): clients/typescript/package-lock.json
	cd clients/typescript && npm ci --ignore-scripts
	@touch $@
