FROM python:3.14-slim

RUN --mount=target=/context cp -r /context /source \
    && pip install --no-cache-dir --constraint /source/constraints.txt '/source[contrib,s3]' \
    && rm -r /source

# A new volume takes its owner from this folder.
RUN useradd --create-home --uid 1000 gymwire && install -d -o gymwire -g gymwire /runs
USER gymwire
WORKDIR /home/gymwire
ENV GYMWIRE_RUNS=/runs

# Ray's default of 3 s between SIGTERM and SIGKILL is too short to write a large checkpoint.
ENV RAY_JOB_STOP_WAIT_TIME_S=120

# Ray sends one report even with usage statistics off, and asks cloud metadata hosts unless it finds this file.
ENV RAY_USAGE_STATS_ENABLED=0
ENV RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
RUN echo '{}' > ~/ray_bootstrap_config.yaml

CMD ["gymwire", "--help"]
