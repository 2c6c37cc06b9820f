FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY gpureg /src/gpureg
RUN pip install --no-cache-dir "/src[plot]" && rm -r /src

RUN useradd --create-home gpureg
USER gpureg
# The installed package is not writable, so compiled kernels are kept here.
ENV NUMBA_CACHE_DIR=/tmp/numba
WORKDIR /data
ENTRYPOINT ["gpureg"]
CMD ["info"]
