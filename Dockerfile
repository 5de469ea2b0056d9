# What a job needs installed, and nothing else: the code travels with the job.
# No ENTRYPOINT, USER or ENV, because Docker and Apptainer slots treat each of them differently.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
ARG PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# On a GPU, torch runs some operators through Triton, which calls a C compiler.
# A job cannot write to the image, so compile Python's own modules now and not at each start.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && python -m compileall -q -x '/tests?/' "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# The cu126 build runs on every GPU that CHTC and OSPool list. An empty index means pip's default.
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu126
RUN pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch==$TORCH_VERSION" \
    && python -c 'from importlib.metadata import requires; print(*requires("torch"), sep="\n")' >/etc/torch-requires

# The CUDA libraries that this build of torch asks for, as two layers that download in parallel.
RUN sed -n '/^cuda-toolkit/p' /etc/torch-requires >/part && pip install --no-warn-conflicts -r /part && rm /part
RUN sed -n '/^nvidia-/p' /etc/torch-requires >/part && pip install --no-warn-conflicts -r /part && rm /part

# The lock, less its torch line so that TORCH_VERSION wins. scripts/image.sh reads /etc/torch-build.
COPY requirements.txt /etc/requirements.txt
RUN sed '/^torch==/d' /etc/requirements.txt >/part && pip install -r /part && rm /part \
    && python -c 'import torch; print(torch.version.cuda or "cpu", torch._C._cuda_getArchFlags() if torch.version.cuda else "")' >/etc/torch-build

# Your own packages. The constraints stop one of them from replacing torch or anything in the lock.
COPY requirements-extra.txt /etc/requirements-extra.txt
RUN pip list --format=freeze >/part && pip install -c /part -r /etc/requirements-extra.txt && rm /part
