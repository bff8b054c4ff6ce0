FROM python:3.11-slim

ARG EXTRAS=demo
WORKDIR /app
COPY README.md pyproject.toml requirements-dev.txt setup.cfg ./
COPY rl_transport rl_transport
RUN pip install --no-cache-dir -c requirements-dev.txt ".[${EXTRAS}]"
COPY scripts/examples scripts/examples

# Processes share memory only with those of the same user, so every container has this one.
RUN useradd --uid 1000 --create-home rl && install -d -o rl /checkpoints
USER rl
ENV PYTHONUNBUFFERED=1
CMD ["rl-transport", "demo"]
