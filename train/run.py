"""Train a policy. The same as `gymwire train`."""

from gymwire.train.cli import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main("train")
