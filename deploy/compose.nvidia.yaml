# Adds the host's NVIDIA GPUs to compose.yaml. The host needs the NVIDIA Container Toolkit.
services:
  kiln:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, graphics, utility]
