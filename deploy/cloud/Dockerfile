# From the top of the repository: docker build -f deploy/cloud/Dockerfile -t hushfleet-cloud .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/hushfleet \
 && /opt/hushfleet/bin/pip install --no-cache-dir --no-deps --only-binary :all: \
      --requirement deploy/cloud/requirements.txt \
 && /opt/hushfleet/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
COPY --from=build /opt/hushfleet /opt/hushfleet
RUN install -d -o 10001 -g 10001 -m 700 /data
# Without a volume, the embedded database would go with the container.
VOLUME /data
USER 10001:10001
ENV PATH=/opt/hushfleet/bin:$PATH HUSHFLEET_DATA=/data NUMBA_CACHE_DIR=/tmp/numba
EXPOSE 7450
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9450/readyz')"]
ENTRYPOINT ["hushfleet", "cloud"]
CMD ["serve", "--bundle", "/run/secrets/cloud.bundle", "--listen", "0.0.0.0:7450", "--metrics", "9450"]
