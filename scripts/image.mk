# The container image. Settings, as in `make build-container ENGINE=podman`: docs/image.md.
.PHONY: build-container push-container sif lock

IMAGE_SH := $(dir $(lastword $(MAKEFILE_LIST)))image.sh
UV ?= $(firstword $(wildcard .venv/bin/uv) uv)

build-container: ## Build the job's image, and record its name in image.sub
	@$(IMAGE_SH) build

push-container: ## Publish the image, and check that a job can pull it
	@$(IMAGE_SH) push

sif: ## Build the job's image as a .sif file, which needs only Apptainer
	@$(IMAGE_SH) sif

# CUDA libraries differ by torch build, so torch chooses them. Only the access point needs htcondor.
lock: ## Pin pyproject.toml's dependencies in requirements.txt (LOCK_FLAGS=--upgrade for newer ones)
	$(UV) pip compile pyproject.toml --extra train --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements.txt $(LOCK_FLAGS) >/dev/null
	grep -Ev '^(cuda-|nvidia-|triton==|htcondor==)' requirements.txt >requirements.tmp
	mv requirements.tmp requirements.txt
