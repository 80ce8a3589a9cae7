# A custom container for Inference Endpoints, which mounts the model at /repository. See docs/serving.md.
FROM python:3.11-slim

# For PDFs that do not embed their fonts. They stand apart, so that they change no page of an existing index.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-dejavu-core fonts-noto-cjk \
    && mv /usr/share/fonts /opt/fonts && rm -rf /var/lib/apt/lists/*
ENV MMHANDLERS_FONT_DIR=/opt/fonts

# PyTorch's wheels bring their own CUDA libraries. For an older driver, pin a release that it can run.
ARG TORCH=torch
WORKDIR /source
COPY pyproject.toml README.md LICENSE handler.py requirements.txt ./
COPY mmhandlers mmhandlers
RUN pip install --no-cache-dir "$TORCH" ".[docling,json,quantize,server]"

# With nothing mounted on this folder, MMHANDLERS_MODEL_ID names the model.
RUN useradd --create-home --uid 1000 mmhandlers && mkdir /repository
USER 1000
WORKDIR /home/mmhandlers
EXPOSE 8000
ENTRYPOINT ["mmhandlers", "serve", "--model", "/repository", "--host", "0.0.0.0", "--port", "8000"]
