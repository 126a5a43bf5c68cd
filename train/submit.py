"""Train as a job on a Ray cluster. The same as `gymwire submit`."""

from gymwire.train.cli import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main("submit")
