# Checks of the images, the manifests and the Ray deployment. The Makefile includes this file.
.PHONY: test-image test-cluster lint-deploy

TARGET ?= cpu
ENGINE ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)
IMAGE_WORK ?= $(HOME)/.cache/clearhead-image
COMPOSE ?= docker compose

# Without Docker: buildah, in the mode that needs neither a daemon nor kernel support.
test-image: export STORAGE_DRIVER = vfs
test-image: export BUILDAH_ISOLATION = chroot
test-image: install
	[ $(ENGINE) = docker ] || deploy/prepare-offline-build.sh $(TARGET) $(IMAGE_WORK)
	TARGET=$(TARGET) ENGINE=$(ENGINE) IMAGE_WORK=$(IMAGE_WORK) $(VENV)/bin/python -m pytest -v -s tests/deploy/test_image.py

# Ray's replicas always open one port on every interface, so the test runs in a network namespace with only loopback.
# Where unshare is not allowed, pass ISOLATE= to use the host's network.
ISOLATE ?= unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' -
test-cluster: install
	$(VENV)/bin/pip install --quiet -e '.[ray]'
	$(VENV)/bin/clearhead download
	$(ISOLATE) $(VENV)/bin/python -m pytest -v --disable-warnings tests/deploy/test_cluster.py

# Needs actionlint, shellcheck, kustomize and Compose on the PATH, but no cluster and no engine.
lint-deploy: install
	$(VENV)/bin/pip install --quiet -r deploy/requirements/tools.txt
	$(VENV)/bin/hadolint Dockerfile
	actionlint
	shellcheck deploy/*.sh deploy/requirements/*.sh tests/*.sh
	$(COMPOSE) --profile cuda config --quiet
	mkdir -p build
	for overlay in cpu gpu; do kustomize build deploy/kubernetes/$$overlay >build/$$overlay.yaml || exit; done
	$(VENV)/bin/kubernetes-validate --strict build/cpu.yaml build/gpu.yaml
