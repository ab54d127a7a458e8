# torch's wheels bring CUDA, cuDNN and NCCL. The host supplies the driver; torch.compile needs a C++ compiler.
# Without libibverbs and its providers, NCCL would use TCP between nodes that have InfiniBand.
FROM python:3.14-slim
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /opt/f2c/
COPY f2c /opt/f2c/f2c
COPY launch /opt/f2c/launch
# faiss-gpu is built for CUDA 12, and torch for CUDA 13. Training does not use faiss.
RUN pip install --no-cache-dir "/opt/f2c[cpu]"
WORKDIR /workspace
CMD ["f2c", "--help"]
