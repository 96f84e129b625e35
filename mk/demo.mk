.PHONY: demo
demo: all | $(filter deps,$(MAKECMDGOALS))
	@BUILD=$(BUILD) PYTHON=$(PYTHON) tests/demo.sh
