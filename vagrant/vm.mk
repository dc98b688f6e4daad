# Test machines: see docs/test-machines.md.
#
#   VM_TEST_PARTS      the parts to test, as in 'rough container'; all by default
#   VM_GUESTS          how many parts run at once; one for each processor by default
#   PYTEST_ARGS        more arguments for pytest
#   SYSTEM             debian-13, debian-12, arm64, or engines, which adds Docker and gVisor
#   KERNEL             6.1 takes Debian 12's kernel, with the same programs
#   VM_TIME_LIMIT      seconds until the guest is shut down
#   CARRY              folders to copy in, each HOST or HOST:GUEST, 16 GiB in all
#   RESULTS            where the guest's /results goes; build/vm-results by default
#   VM_CPU, VM_MEMORY  QEMU's -cpu and -m; VM_CPU=max emulates AVX2
#   VM_CORES           2 by default. Emulated guests that share a host do far better with 1 each
#   VM_CACHE           built images and saved states, which several checkouts can share
#   VM_MIRROR          the Debian mirror to build from
#
# `make` turns every failure into status 2. `python3 vagrant/vm 'COMMAND'` exits with the command's
# own status, 124 at the time limit, or 125 if the guest failed; `--cold` boots it afresh.
# Tests see CI and each SANDBOX_TEST_* of the host's. The guest adds SANDBOX_TEST_GUEST,
# SANDBOX_TEST_SHAPE, and SANDBOX_TEST_SLOWDOWN, the factor for time allowances.

VM_TIME_LIMIT ?= 1800
WITH_KERNEL = $(if $(KERNEL),--kernel '$(KERNEL)')
VM = python3 vagrant/vm $(WITH_KERNEL) $(if $(SYSTEM),--system '$(SYSTEM)') --time-limit '$(VM_TIME_LIMIT)' \
	$(foreach folder,$(CARRY),--carry '$(folder)') $(if $(RESULTS),--results '$(RESULTS)')

# These reach the guest as typed: make expands no `$` in them.
override CMD := $(value CMD)
override PYTEST_ARGS := $(value PYTEST_ARGS)
export CMD PYTEST_ARGS VM_TEST_PARTS

.PHONY: vm-run vm-test-short vm-test-full vm-soak vagrant-test vagrant-validate

vm-run:
	@$(VM) -- "$$CMD"

vm-test-full: VM_TIME_LIMIT = 3600
vm-test-full: export SANDBOX_TEST_FULL = 1
vm-test-short vm-test-full: vm-test-%:
	@python3 vagrant/vm/suite.py $* $(WITH_KERNEL) --time-limit '$(VM_TIME_LIMIT)' \
	  $(if $(VM_GUESTS),--guests '$(VM_GUESTS)')

vm-soak: VM_TIME_LIMIT = 7200
vm-soak: export VM_CORES ?= 1
vm-soak: export SANDBOX_TEST_SOAK_RUNS ?= 1000
vm-soak: export SANDBOX_TEST_SOAK_LANES ?= 3
vm-soak: export SANDBOX_TEST_SOAK_SANDBOXES ?= 100
vm-soak:
	@$(VM) 'in-shape root python3 -m pytest -s tests/test_soak.py tests/open/test_open_soak.py'

vagrant-test:
	@python3 vagrant/vm/vagrant_test.py $(WITH_KERNEL) $(MACHINE)

vagrant-validate:
	cd vagrant && VAGRANT_CHECKPOINT_DISABLE=1 vagrant validate
