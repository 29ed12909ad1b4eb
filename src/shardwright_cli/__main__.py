import sys

from shardwright_cli import main

if __name__ == "__main__":
    sys.exit(main())
