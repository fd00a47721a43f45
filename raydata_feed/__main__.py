"""`python -m raydata_feed` is the `raydata-feed` command."""

from raydata_feed.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
