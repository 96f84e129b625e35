# `make deps demo` must install before it builds, even in parallel, so the build is a step of its own.
.PHONY: demo
demo: | $(filter deps,$(MAKECMDGOALS))
	@$(MAKE) all
	@BUILD=$(BUILD) PYTHON=$(PYTHON) tests/demo.sh
