# Test machines: see docs/test-machines.md.

VM_TIME_LIMIT ?= 1800
WITH_KERNEL = $(if $(KERNEL),--kernel '$(KERNEL)')
VM = python3 vagrant/vm $(WITH_KERNEL) $(if $(SYSTEM),--system '$(SYSTEM)') --time-limit '$(VM_TIME_LIMIT)' \
	$(foreach folder,$(CARRY),--carry '$(folder)') $(if $(RESULTS),--results '$(RESULTS)')

# These reach the guest as typed: make expands no `$` in them.
override CMD := $(value CMD)
override PYTEST_ARGS := $(value PYTEST_ARGS)
export CMD PYTEST_ARGS VM_TEST_SHAPES

.PHONY: vm-run vm-test vm-test-short vm-test-full vagrant-test vagrant-validate

vm-run:
	@$(VM) -- "$$CMD"

vm-test-short: VM_TEST_SHAPES := $(or $(VM_TEST_SHAPES),root runner)
vm-test-short:
	@$(VM) 'python3 vagrant/guest/suite.py short'

vm-test: VM_TIME_LIMIT = 3600
vm-test:
	@$(VM) 'python3 vagrant/guest/suite.py quick'

vm-test-full: VM_TIME_LIMIT = 14400
vm-test-full: export SANDBOX_TEST_FULL = 1
vm-test-full:
	@$(VM) 'python3 vagrant/guest/suite.py full'

vagrant-test:
	@python3 vagrant/vm/vagrant_test.py $(WITH_KERNEL) $(MACHINE)

vagrant-validate:
	cd vagrant && VAGRANT_CHECKPOINT_DISABLE=1 vagrant validate
