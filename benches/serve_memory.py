"""Measures what `--embeddings` adds to the resident memory of a server that generates.

    python3 benches/serve_memory.py MODEL.gguf [--device gpu]

Both servers write a reply first, and the second also embeds a batch of texts. It fails if that one
needs over 1.1 times the memory. A GPU's own memory counts only under a software driver.
"""

import argparse
import sys

from serving import Server

LIMIT = 1.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=512, help="of the prompt, and of the batch")
    args = parser.parse_args()

    sizes = []
    tokens = list(range(10, 10 + args.tokens))
    for flags in ([], ["--embeddings"]):
        with Server(args.kiln, args.model, "--device", args.device, *flags) as server:
            server.ok("/v1/completions", {"prompt": tokens, "max_tokens": 2})
            if flags:
                server.ok("/v1/embeddings", {"input": [tokens[part::4] for part in range(4)]})
            sizes.append(server.megabytes())
    plain, both = sizes
    print(f"serve: {plain:.0f} MiB; with --embeddings: {both:.0f} MiB; {both / plain:.3f} times")
    sys.exit(both > LIMIT * plain)


if __name__ == "__main__":
    main()
