# Kiln's server on the CPU. For a GPU, add `-f compose.nvidia.yaml`, or `-f compose.dri.yaml` for AMD and Intel.
name: kiln

services:
  kiln:
    image: ${KILN_IMAGE:-localhost/kiln}
    build:
      context: ..
      dockerfile: deploy/Containerfile
    command: ["serve", "${KILN_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      KILN_API_KEY: ${KILN_API_KEY:?set it to the key that clients must send}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${KILN_LISTEN:-127.0.0.1:8080}:8080
    volumes:
      - store:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: unless-stopped
    # Running requests get 30 seconds.
    stop_grace_period: 40s

volumes:
  store:
