# From the root of this repository: docker build -f examples/ci/Dockerfile -t agent .
FROM python:3.13-slim
COPY . /opt/sandbox
RUN pip install --no-cache-dir /opt/sandbox && useradd --create-home agent
USER agent
WORKDIR /home/agent
# As pid 1, sandbox reaps orphans and takes `docker stop` for a cancellation: no --init is needed.
# Keep the grace (5s) well under `docker stop`'s wait (10s).
ENTRYPOINT ["sandbox", "run", "--timeout", "30m"]
