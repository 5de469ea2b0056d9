# The container image. Settings, as in `make build-container ENGINE=podman`: docs/image.md.
.PHONY: build-container push-container sif lock

UV ?= $(firstword $(wildcard .venv/bin/uv) uv)

build-container: ## Build the job's image, and record its name in image.sub
	@scripts/image.sh build

push-container: ## Publish the image, and check that a job can pull it
	@scripts/image.sh push

sif: ## Turn the image into a .sif file, for staging or OSDF
	@scripts/image.sh sif

# CUDA libraries differ by torch build, so torch chooses them. Only the access point needs htcondor.
lock: ## Pin pyproject.toml's dependencies in requirements.txt (LOCK_FLAGS=--upgrade for newer ones)
	$(UV) pip compile pyproject.toml --extra train --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements.txt $(LOCK_FLAGS) >/dev/null
	grep -Ev '^(cuda-|nvidia-|triton==|htcondor==)' requirements.txt >requirements.tmp
	mv requirements.tmp requirements.txt
