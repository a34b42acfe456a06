# Adds the host's AMD and Intel GPUs to compose.yaml.
services:
  kiln:
    devices:
      - /dev/dri:/dev/dri
    group_add:
      - ${RENDER_GID:?set it to the output of stat -c %g /dev/dri/renderD128}
