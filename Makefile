# Each target first installs the system packages that it lacks.

PREFIX ?= /usr/local
FEATURES ?=
CARGO_TARGET_DIR ?= target
RELEASE := $(CARGO_TARGET_DIR)/release

BUILD_PACKAGES := gcc libc6-dev pkg-config libhwloc-dev libudev-dev libfabric1 libucx0
TEST_PACKAGES := g++ gfortran gdb cmake meson libfabric-dev iproute2 nftables procps hostname util-linux valgrind
INTEROP_PACKAGES := libpmix-dev python3-dev python3-venv
LINT_PACKAGES := g++ git shellcheck python3-venv

# Every selection of tests starts from this, so that they all share one build.
TESTS := cargo test --workspace --all-features
TRANSPORT_TESTS := $(TESTS) --test transport
# These make cargo run each test program in a guest that has the RDMA device rxe0.
RUNNER := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER
ON_SOFT_ROCE := $(RUNNER)=scripts/with-soft-roce
ON_TWO_VERBS_HOSTS := $(RUNNER)='scripts/soft-roce/two-hosts $(RELEASE)/farside'

.PHONY: demo test test-replay test-scale soak soak-links install test-interop test-cluster test-gpu test-instructions bench-peers bench-files bench-fortran bench-nwchem bench-nic-costs lint fuzz halo packages test-packages

demo: halo
	$(RELEASE)/farside run -n 4 $(RELEASE)/examples/halo
	$(RELEASE)/farside bench --quick

test: test-packages
	$(TESTS) -- --skip 4096_ranks

# Thousands of seeds of the replayed jobs take minutes, as do thousands of simulated ranks.
SEEDS ?= 10000
test-replay: test-packages
	TEST_SEEDS=$(SEEDS) $(TESTS) --lib every_seed -- --show-output

test-scale: test-packages
	$(TESTS) --test engine scaling -- --show-output --test-threads 1

SOAK_SECONDS ?= 600
soak: test-packages
	TEST_SOAK_SECONDS=$(SOAK_SECONDS) $(TESTS) --test conformance soak -- --nocapture

# Cuts, resets and restores links under checked traffic, on each fabric.
LINK_SECONDS ?= 300
soak-links: test-packages
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	FARSIDE_FABRIC=ofi benches/failover/run '$(CARGO_TARGET_DIR)/interop' $(LINK_SECONDS)
	FARSIDE_FABRIC=ucx benches/failover/run '$(CARGO_TARGET_DIR)/interop' $(LINK_SECONDS)

install: packages
	cargo build --release --package farside --package farside-mpi-abi --package farside-mpich --features '$(FEATURES)'
	install -D $(RELEASE)/farside '$(PREFIX)/bin/farside'
	ln -sf farside '$(PREFIX)/bin/mpiexec'
	ln -sf farside '$(PREFIX)/bin/mpirun'
	mpi/install '$(PREFIX)'

# Farside with MPICH, Open MPI and their users' programs.
test-interop: halo test-packages
	@scripts/install-packages $(INTEROP_PACKAGES)
	scripts/test-launchers $(RELEASE)/examples/halo
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	tests/interop/run '$(CARGO_TARGET_DIR)/interop'
	TEST_ABI=mpich $(TESTS) --test mpi -- files:: programs:: solvers::
	peers=$$(scripts/install-peers) && LD_LIBRARY_PATH=$$peers/mpich/lib $(TRANSPORT_TESTS)
	peers=$$(scripts/install-peers) && LD_LIBRARY_PATH=$$peers/mpich/lib \
	  $(TESTS) --test conformance --test engine -- libfabric ucx
	peers=$$(scripts/install-peers) && IMITATION_LIBRARY=$$peers/mpich/lib/libfabric.so.1 $(TESTS) --test imitation

# Farside under real daemons, on hosts made of namespaces, and on real verbs under qemu.
test-cluster: halo test-packages
	@scripts/install-packages $(INTEROP_PACKAGES)
	scripts/cluster/test $(RELEASE)/farside $(RELEASE)/examples/halo
	@scripts/install-packages ibverbs-providers
	$(ON_SOFT_ROCE) TEST_NIC=rxe0 $(TRANSPORT_TESTS) ofi_default
	$(ON_TWO_VERBS_HOSTS) cargo test --test conformance -- --exact core_under_any_launcher --nocapture
	peers=$$(scripts/install-peers) && LD_LIBRARY_PATH=$$peers/mpich/lib \
	  $(ON_SOFT_ROCE) TEST_NIC=rxe0 $(TRANSPORT_TESTS) ucx_default
	peers=$$(scripts/install-peers) && scripts/soft-roce/test $(RELEASE)/farside $$peers/mpich/lib

# Fails if a mapped operation has grown by more than a tenth, or a put on an RDMA NIC beyond its limits.
test-instructions: halo test-packages
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	benches/instructions/check $(RELEASE)/examples/instructions '$(CARGO_TARGET_DIR)/interop'
	benches/instructions/check-injected $(RELEASE)/examples/instructions '$(CARGO_TARGET_DIR)/interop'

ROUNDS ?= 3
bench-peers: test-packages
	@scripts/install-packages python3 python3-venv
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	benches/peers/compare.py --prefix '$(CARGO_TARGET_DIR)/interop' --rounds $(ROUNDS) \
	  --chart '$(CARGO_TARGET_DIR)/leads.svg' --markdown '$(CARGO_TARGET_DIR)/leads.md'
	benches/peers/programs.py '$(CARGO_TARGET_DIR)/interop'

# Collective access to a file, puts of Fortran array sections, and NWChem, beside MPICH.
bench-files bench-fortran bench-nwchem: bench-%: test-packages
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	benches/$*/run '$(CARGO_TARGET_DIR)/interop'

# Counts on imitated RDMA NICs, beside MPICH's.
bench-nic-costs: test-packages
	@scripts/install-packages python3
	$(MAKE) install PREFIX='$(CARGO_TARGET_DIR)/interop'
	benches/nic-costs/table.py --prefix '$(CARGO_TARGET_DIR)/interop'

# Leaves programs that need neither cargo nor this tree in GPU_TESTS, and runs them if there is a GPU.
GPU_TESTS ?= $(CARGO_TARGET_DIR)/gpu
test-gpu: packages
	scripts/gpu/build '$(GPU_TESTS)'
	'$(GPU_TESTS)/run'

lint: packages
	@scripts/install-packages $(LINT_PACKAGES)
	scripts/lint

FUZZ_SECONDS ?= 300
fuzz: test-packages
	fuzz/run $(FUZZ_SECONDS)

halo: packages
	cargo build --release --bin farside --example halo --example instructions

packages:
	@scripts/install-packages $(BUILD_PACKAGES)

test-packages: packages
	@scripts/install-packages $(TEST_PACKAGES)
