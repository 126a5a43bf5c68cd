"""Score a saved policy. The same as `gymwire evaluate`."""

from gymwire.train.cli import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main("evaluate")
