"""`python -m torchferry`."""

from torchferry.cli import main

if __name__ == "__main__":
    main()
