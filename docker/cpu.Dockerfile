FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY gpureg /src/gpureg
RUN pip install --no-cache-dir "/src[plot]" && rm -r /src

# Kernels are compiled for the processor that builds the image. On another, whoever runs it
# compiles them again, in the background.
ENV NUMBA_CACHE_DIR=/var/cache/gpureg
RUN gpureg compile && chmod -R a+rwX /var/cache/gpureg

RUN useradd --create-home gpureg
USER gpureg
WORKDIR /data
ENTRYPOINT ["gpureg"]
CMD ["info"]
