# Builds the image that jobs run in: `make sif` with Apptainer, or `make build-container push-container` with Docker.
include htctune/kit/scripts/image.mk
