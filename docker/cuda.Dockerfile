# The cuda13 extra brings cuBLAS, cuSOLVER and NVRTC as wheels, so the base image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 python3-venv \
    && rm -r /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY pyproject.toml README.md /src/
COPY gpureg /src/gpureg
RUN pip install --no-cache-dir "/src[cuda13,plot]" && rm -r /src

# Kernels are compiled for the processor that builds the image. On another, whoever runs it
# compiles them again, in the background.
ENV NUMBA_CACHE_DIR=/var/cache/gpureg
RUN gpureg compile && chmod -R a+rwX /var/cache/gpureg

# Ubuntu's own user has the number 1000, which most often owns a folder that is mounted here.
USER 1000
ENV CUPY_CACHE_DIR=/tmp/cupy
WORKDIR /data
ENTRYPOINT ["gpureg"]
CMD ["info"]
