# docker build -t clearhead .                                       CPU
# docker build -t clearhead:cuda --target cuda .                    NVIDIA GPU
# docker build -t clearhead:gpt2 --build-arg MODEL=openai-community/gpt2 .    embeds the model, for offline use

# Any Debian image with Python 3.14, its venv module and its C headers works.
ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PYTHONUNBUFFERED=1
# Slim images drop the standard library's bytecode, which a read-only root would then compile at every start.
RUN python3 -m venv /opt/venv \
    && python -m compileall -q -x '/tests?/' "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home clearhead \
    && install -d -o clearhead -g root -m 775 /cache


FROM base AS wheel
WORKDIR /src
COPY deploy/requirements/build.txt .
RUN pip install --no-cache-dir --no-deps -r build.txt
COPY pyproject.toml README.md ./
COPY model model
COPY service service
RUN hatchling build --target wheel --directory /dist


# Shared by both images. Kernels are compiled into /cache at the first start, so an image runs on any CPU.
FROM base AS runtime
LABEL org.opencontainers.image.title=Clearhead \
      org.opencontainers.image.description="A fast inference server for small Transformers that shows their attention."
ENV CLEARHEAD_HOST=0.0.0.0 \
    CLEARHEAD_PORT=8000 \
    XDG_CACHE_HOME=/cache \
    TMPDIR=/cache
WORKDIR /cache
EXPOSE 8000
COPY deploy/healthcheck.py /opt/healthcheck.py
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "-I", "/opt/healthcheck.py"]
ENTRYPOINT ["clearhead", "serve"]


# Layers are ordered from least to most frequently changed: torch, libraries, Clearhead.
FROM runtime AS cuda
# Triton builds its kernel launcher at run time, with gcc and the headers of libc and Python. Debian removes superseded
# package versions from its archive, so these cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=source=deploy/requirements/cuda.txt,target=/mnt/torch.txt \
    pip install --no-cache-dir --no-deps -r /mnt/torch.txt \
    && rm -rf /opt/venv/lib/python3*/site-packages/torch/include /opt/venv/lib/python3*/site-packages/torch/test
RUN --mount=source=deploy/requirements/common.txt,target=/mnt/common.txt \
    pip install --no-cache-dir --no-deps -r /mnt/common.txt
RUN --mount=from=wheel,source=/dist,target=/mnt/dist \
    pip install --no-cache-dir --no-deps /mnt/dist/*.whl
# An embedded model is stored in /opt/cache, so that the /cache volume does not shadow it.
ARG MODEL="" REVISION=""
ENV CLEARHEAD_MODEL=$MODEL \
    CLEARHEAD_REVISION=$REVISION \
    HF_HOME=${MODEL:+/opt}/cache/huggingface
RUN --mount=type=secret,id=hf_token \
    if [ -n "$MODEL" ]; then HF_TOKEN_PATH=/run/secrets/hf_token clearhead download && chmod -R a+rX /opt/cache; fi
ENV HF_HUB_OFFLINE=${MODEL:+1} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache/triton
USER 10001:10001
VOLUME /cache


# The last stage is the default target.
FROM runtime AS cpu
RUN --mount=source=deploy/requirements/cpu.txt,target=/mnt/torch.txt \
    pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu -r /mnt/torch.txt \
    && rm -rf /opt/venv/lib/python3*/site-packages/torch/include /opt/venv/lib/python3*/site-packages/torch/test
RUN --mount=source=deploy/requirements/common.txt,target=/mnt/common.txt \
    pip install --no-cache-dir --no-deps -r /mnt/common.txt
RUN --mount=from=wheel,source=/dist,target=/mnt/dist \
    pip install --no-cache-dir --no-deps /mnt/dist/*.whl \
    && pip --no-cache-dir check
ARG MODEL="" REVISION=""
ENV CLEARHEAD_MODEL=$MODEL \
    CLEARHEAD_REVISION=$REVISION \
    HF_HOME=${MODEL:+/opt}/cache/huggingface
RUN --mount=type=secret,id=hf_token \
    if [ -n "$MODEL" ]; then HF_TOKEN_PATH=/run/secrets/hf_token clearhead download && chmod -R a+rX /opt/cache; fi
ENV HF_HUB_OFFLINE=${MODEL:+1}
USER 10001:10001
VOLUME /cache
