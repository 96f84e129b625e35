# The plug-ins on the real frameworks. `make test-frameworks-quick` is the smallest form of each.
FRAMEWORKS := checkpoint distributed vllm

.PHONY: test-frameworks test-frameworks-quick
test-frameworks:
	@MAKE='$(MAKE)' mk/steps.sh $(FRAMEWORKS:%=test-%)

test-frameworks-quick:
	@MAKE='$(MAKE)' mk/steps.sh $(FRAMEWORKS:%=test-%-quick)
