# The image of the supervisor, the sidecar and the init container. From the repository's root:
#   docker build --file deploy/Dockerfile --tag nccl-supervisor:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /build
RUN python -m venv /opt/venv
COPY pyproject.toml ./
# All dependencies but torch, which only workers import. It would add gigabytes.
RUN python -c 'import re, tomllib; \
needed = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
print(*(each for each in needed if re.match(r"[\w.-]+", each)[0] != "torch"), sep="\n")' > requirements.txt \
    && /opt/venv/bin/pip install --no-cache-dir --requirement requirements.txt
COPY . ./
RUN /opt/venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir dist . \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps dist/*.whl

FROM ${BASE}
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 1000 --user-group --create-home supervisor
ENV PATH=/opt/venv/bin:$PATH
# By number, or Kubernetes cannot tell that it is not root.
USER 1000:1000
EXPOSE 29450
ENTRYPOINT ["supervisor"]
CMD ["serve"]
