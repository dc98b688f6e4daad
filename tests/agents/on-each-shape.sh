#!/bin/bash
# In the guest, as root: see `make agents-vm-test`.
export SANDBOX_TEST_AGENTS=codex CI=true # so that a skip fails
status=0
for shape in ${VM_TEST_SHAPES:-runner container user no-manager hybrid root}; do
    echo "== $shape"
    in-shape "$shape" python3 -m pytest -q -s --tb=short -p no:cacheprovider -m agents tests/agents \
        -k whatever_the_host_offers || status=1
done
exit $status
